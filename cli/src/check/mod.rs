//! `farside info --check`: moves and verifies data on each route, and prints one page.
//!
//! Any call may block forever on a broken link. So all communication runs on other threads, and the
//! main thread only waits for them with a timeout. Each rank sends its findings straight to rank 0,
//! so that a rank that cannot report does not hide those of others.

mod page;
mod transfers;

use std::process::ExitCode;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant};

use farside::{Builder, Builtin, Context, Result, Source, World};
use farside_launch::{create_bootstrap, is_launched};
use page::{Finding, Page, RankReport, Severity};

use crate::limits::{LOCKED_MEMORY, query_limits};
use crate::run::launch_self;

/// The tags below these are those of [`transfers`].
const REPORT_TAG: u32 = 1000;
const STATUS_TAG: u32 = 1001;
/// The time that rank 0 gets for each rank, to connect to it and to reply.
const TIME_PER_RANK: Duration = Duration::from_millis(10);
/// After a failed start-up, other ranks give the launcher this long to end the job after rank 0 has
/// exited. Most such errors are the same on all ranks.
const ERROR_DELAY: Duration = Duration::from_secs(2);

/// With `is_section`, the job prints only its routes, as part of the page of [`check_node`].
pub(crate) fn run_check(timeout: Duration, is_section: bool) -> Result<ExitCode> {
    if !is_launched() {
        return check_node();
    }
    let bootstrap = create_bootstrap()?;
    let rank = bootstrap.rank();
    let world = match Builder::new().join(bootstrap) {
        Ok(world) if world.size() == 1 => return check_node(),
        // The threads that use it may never return.
        Ok(world) => &*Box::leak(Box::new(world)),
        Err(error) => {
            if rank > 0 {
                thread::sleep(ERROR_DELAY);
            }
            let mut page = Page::default();
            let finding = Finding::new(page::START_UP, "error", error, Severity::Failure);
            page.add_report(rank, create_report(vec![finding]));
            crate::print(page.format(is_section))?;
            return Ok(ExitCode::FAILURE);
        }
    };
    let start = Instant::now();
    let report = create_report(transfers::test_routes(world, start + timeout)?);
    let report_timeout = timeout / 2 + TIME_PER_RANK * world.size() as u32;
    let has_passed = match rank {
        0 => {
            let page = gather_reports(world, report, start + timeout + report_timeout)?;
            crate::print(page.format(is_section))?;
            broadcast_status(world, page.has_passed(), report_timeout)?
        }
        _ => send_report(world, &report, start + timeout + 2 * report_timeout)?,
    };
    if !has_passed {
        // A normal exit would wait for the broken links, and print a warning on each rank.
        World::abort_process(1);
    }
    Ok(ExitCode::SUCCESS)
}

/// Runs a job of two ranks on each transport that this node can open.
fn check_node() -> Result<ExitCode> {
    let mut page = Page::default();
    page.add_report(0, create_report(Vec::new()));
    crate::print(page::format_title("this node, with 2 ranks for each transport"))?;
    let (mut has_passed, mut tested_count) = (true, 0usize);
    let (survey, mut has_unusable_port) = (Builder::new().survey()?, false);
    let setting = survey.settings.iter().find(|setting| setting.name == "FARSIDE_TRANSPORT");
    let requested = setting.filter(|setting| !setting.is_default).map(|setting| &setting.value);
    for info in survey.transports {
        let name = info.transport.name();
        if let Some(error) = info.obstacle {
            crate::print(page::format_unusable(name, error))?;
            match requested {
                Some(names) => has_passed &= names.split(',').all(|requested| requested != name),
                None => {
                    has_unusable_port |=
                        info.transport == Builtin::Verbs && !info.devices.is_empty()
                }
            }
            continue;
        }
        let mut output = Vec::new();
        let status = launch_self(2, Some(info.transport), Some("--section"), &mut output)?;
        has_passed &= status == ExitCode::SUCCESS;
        tested_count += 1;
        // The launcher has described the crash.
        if output.is_empty() {
            crate::print(format_args!("\n{name}: FAILED\n"))?;
        }
        crate::print(String::from_utf8_lossy(&output).replace(page::START_UP, name))?;
    }
    let result = match (has_passed, tested_count) {
        (true, 1..) if has_unusable_port => {
            "passed, with a fallback. This node has a verbs port that jobs cannot use."
        }
        (true, 1..) => {
            "passed. To test the network too, start one rank or more on each node with \
                        your launcher."
        }
        (true, 0) => "FAILED. No transport is usable.",
        (false, _) => "FAILED.",
    };
    crate::print(page.format_limits() + &page::format_result(result))?;
    Ok(if has_passed && tested_count > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Adds this rank's host name and the limits that matter to `findings`.
fn create_report(mut findings: Vec<Finding>) -> RankReport {
    for limit in query_limits() {
        let value = match limit.effect {
            Some(effect) => format!("{}: {effect}", limit.value),
            None if limit.name == LOCKED_MEMORY => limit.value,
            None => continue,
        };
        findings.push(Finding::new(page::LIMITS, limit.name, value, Severity::Information));
    }
    let hostname = rustix::system::uname().nodename().to_string_lossy().into_owned();
    RankReport { hostname, findings }
}

/// Runs `body` on a new thread, and returns the receiver of what it sends.
fn spawn_sender<T: Send + 'static>(
    body: impl FnOnce(Sender<T>) + Send + 'static,
) -> Result<Receiver<T>> {
    let (sender, receiver) = channel();
    thread::Builder::new().spawn(move || body(sender)).context("start a thread")?;
    Ok(receiver)
}

/// Returns `None` at `deadline`, or once all senders have been dropped.
fn receive_until<T>(receiver: &Receiver<T>, deadline: Instant) -> Option<T> {
    receiver.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
}

fn gather_reports(world: &'static World, report: RankReport, deadline: Instant) -> Result<Page> {
    let reports = spawn_sender(|sender| {
        let mut report_count = 1;
        while report_count + world.failed().len() < world.size() {
            // It fails once for each rank that fails.
            let Ok((bytes, status)) = world.recv_vec::<u8>(Source::Any, REPORT_TAG) else {
                thread::sleep(Duration::from_millis(10));
                continue;
            };
            report_count += 1;
            if let Ok(report) = serde_json::from_slice(&bytes) {
                let _ = sender.send((status.source, report));
            }
        }
    })?;
    let mut page = Page::default();
    page.add_report(0, report);
    while let Some((rank, report)) = receive_until(&reports, deadline) {
        page.add_report(rank, report);
    }
    page.add_missing_ranks(world.size());
    Ok(page)
}

/// Tells the other ranks whether the check has passed, and returns that. They wait for it, because
/// a launcher ends the job at the first failure, perhaps before the page is printed.
fn broadcast_status(world: &'static World, has_passed: bool, timeout: Duration) -> Result<bool> {
    let done = spawn_sender::<()>(move |_sender| {
        let send = |rank| world.isend(vec![u8::from(has_passed)], rank, STATUS_TAG).ok();
        farside::wait_all(&(1..world.size()).filter_map(send).collect::<Vec<_>>());
    })?;
    receive_until(&done, Instant::now() + timeout);
    Ok(has_passed)
}

/// Sends `report` to rank 0, and returns whether the check has passed.
fn send_report(world: &'static World, report: &RankReport, deadline: Instant) -> Result<bool> {
    let bytes = serde_json::to_vec(report).context("write JSON")?;
    let status = spawn_sender(move |sender| {
        let mut status = [0u8];
        let result = world.sendrecv((&bytes, 0, REPORT_TAG), (&mut status, 0, STATUS_TAG));
        let _ = sender.send(result.is_ok() && status == [1]);
    })?;
    Ok(receive_until(&status, deadline).unwrap_or_else(|| {
        eprintln!("farside: rank {}: timed out waiting for the result from rank 0", world.rank());
        false
    }))
}
