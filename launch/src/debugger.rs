use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use farside_core::{Context, Result};
use rustix::process::{PTracer, set_ptracer};
use signal_hook::consts::SIGCONT;

/// Calls `announce`, and waits until a debugger has attached or `SIGCONT` has arrived.
///
/// It polls instead of raising `SIGSTOP`, which has no effect in PID 1 of a container.
pub fn wait_for_debugger(announce: impl FnOnce()) -> Result<()> {
    let read_tracer = || {
        Some(
            fs::read_to_string("/proc/self/status")
                .ok()?
                .lines()
                .find(|line| line.starts_with("TracerPid"))?
                .to_owned(),
        )
    };
    let (is_resumed, initial_tracer) = (Arc::new(AtomicBool::new(false)), read_tracer());
    let action =
        signal_hook::flag::register(SIGCONT, Arc::clone(&is_resumed)).context("catch SIGCONT")?;
    // Under Yama, only a parent could attach.
    let _ = set_ptracer(PTracer::Any);
    announce();
    while !is_resumed.load(Ordering::Relaxed) && read_tracer() == initial_tracer {
        thread::sleep(Duration::from_millis(20));
    }
    signal_hook::low_level::unregister(action);
    Ok(())
}
