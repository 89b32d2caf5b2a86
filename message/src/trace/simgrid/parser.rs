//! Parses a trace line into an action. Arguments are in the order of SimGrid's `smpi_replay.cpp`.

use std::iter::Peekable;
use std::str::SplitWhitespace;
use std::time::Duration;

use super::action::{Action, KINDS, RecvArgs, RequestKey, SendArgs};
use super::format::{ANY_SOURCE, ANY_TAG, DATATYPE_SIZES, NULL_DATATYPE, PROC_NULL, UNDEFINED};
use super::{CollectiveCall, ResultScope};
use crate::selector::{Source, Tag};

/// The greatest length in bytes that a line may have.
const MAX_LEN: usize = 1 << 40;

/// The error describes what is wrong with the line.
type ParseResult<T> = Result<T, String>;

/// Splits `line` into its leading rank and the remaining text.
pub fn split_rank(line: &str) -> ParseResult<(usize, &str)> {
    let (word, remaining) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    let rank = word.parse::<u32>().map_err(|_| format!("{} is not a rank", quote_input(word)))?;
    Ok((rank as usize, remaining))
}

/// Reads the lines of one rank, in order.
pub struct Parser {
    rank: usize,
    size: usize,
    /// The element size in bytes when a line omits the datatype.
    default_element_size: usize,
}

struct Arguments<'a> {
    words: Peekable<SplitWhitespace<'a>>,
    parser: &'a Parser,
}

impl Parser {
    /// A parser for the lines of `rank`, in a job of `size` ranks.
    pub fn new(rank: usize, size: usize) -> Self {
        Self { rank, size, default_element_size: 1 }
    }

    /// Parses `text`, the part of a line after the rank. Returns the action's kind and the action.
    pub fn parse(&mut self, text: &str) -> ParseResult<(usize, Action)> {
        let mut words = text.split_whitespace().peekable();
        let name = words.next().ok_or("an action must follow the rank")?;
        let kind =
            KINDS.iter().position(|known| known.eq_ignore_ascii_case(name)).ok_or_else(|| {
                format!("there is no action {}; there are {}", quote_input(name), KINDS.join(", "))
            })?;
        if KINDS[kind] == "init" {
            self.default_element_size = if words.peek().is_some() { size_of::<f64>() } else { 1 };
        }
        let mut arguments = Arguments { words, parser: self };
        let action =
            arguments.parse_action(KINDS[kind]).and_then(|action| match arguments.words.next() {
                Some(extra) => Err(format!("{} is one argument too many", quote_input(extra))),
                None => Ok(action),
            });
        Ok((kind, action.map_err(|cause| format!("{}: {cause}", KINDS[kind]))?))
    }
}

impl Arguments<'_> {
    fn parse_action(&mut self, name: &str) -> ParseResult<Action> {
        let local_rank = self.parser.rank as i64;
        Ok(match name {
            "init" | "finalize" | "comm_size" | "comm_split" | "comm_dup" | "location" => {
                self.words.by_ref().for_each(drop);
                Action::NoOp
            }
            "compute" => Action::Compute(self.parse_non_negative("the flops")?),
            "sleep" => Action::Sleep(
                Duration::try_from_secs_f64(self.parse_non_negative("the time")?)
                    .map_err(|error| error.to_string())?,
            ),
            "send" | "isend" => {
                let (to, tag) =
                    (self.parse_integer("the destination")?, self.parse_integer("the tag")?);
                let len =
                    to_byte_len(self.parse_non_negative("the count")?, self.parse_element_size()?)?;
                let key = (name == "isend").then_some([local_rank, to, tag]);
                self.to_send_args(to, tag, len)?
                    .map_or(Action::NoOp, |send| Action::Send(send, key))
            }
            "recv" | "irecv" => {
                let (from, tag) = (self.parse_source()?, self.parse_integer("the tag")?);
                let (count, element_size) =
                    (self.parse_number("the count")?, self.parse_element_size()?);
                let len = (count >= 0.0).then(|| to_byte_len(count, element_size)).transpose()?;
                let key = (name == "irecv").then_some([from, local_rank, tag]);
                self.to_recv_args(from, tag, len)?
                    .map_or(Action::NoOp, |receive| Action::Receive(receive, key))
            }
            "sendRecv" => {
                let (sent, to) = (
                    self.parse_non_negative("the send count")?,
                    self.parse_integer("the destination")?,
                );
                let (received, from) =
                    (self.parse_non_negative("the receive count")?, self.parse_source()?);
                let (sent, received) = (
                    to_byte_len(sent, self.parse_element_size()?)?,
                    to_byte_len(received, self.parse_element_size()?)?,
                );
                Action::SendReceive(
                    self.to_send_args(to, 0, sent)?,
                    self.to_recv_args(from, 0, Some(received))?,
                )
            }
            "test" => Action::Test(self.parse_key()?),
            "wait" => Action::Wait(self.parse_key()?),
            "waitall" => self
                .parse_optional(|arguments| arguments.parse_non_negative("the count"))
                .map(|_| Action::WaitAll)?,
            "reduce" | "allreduce" | "scan" | "exscan" => {
                let (count, flops) =
                    (self.parse_non_negative("the count")?, self.parse_non_negative("the flops")?);
                let scope = match name {
                    "reduce" => ResultScope::Root(self.parse_root()?),
                    "allreduce" => ResultScope::All,
                    "scan" => ResultScope::Inclusive,
                    _ => ResultScope::Exclusive,
                };
                let element_size = self.parse_element_size()?;
                Action::Collective(
                    CollectiveCall::Reduce {
                        len: to_byte_len(count, element_size)?,
                        element_size,
                        scope,
                    },
                    flops,
                )
            }
            "reducescatter" => {
                let (counts, flops) = (self.parse_counts()?, self.parse_non_negative("the flops")?);
                Action::Collective(
                    CollectiveCall::ReduceScatter { lens: self.parse_lens(&counts)? },
                    flops,
                )
            }
            _ => Action::Collective(self.parse_data_movement(name)?, 0.0),
        })
    }

    fn parse_data_movement(&mut self, name: &str) -> ParseResult<CollectiveCall> {
        let rank = self.parser.rank;
        let by_rank = |lens: Vec<usize>, root| (0..).zip(lens).filter(|_| rank == root).collect();
        Ok(match name {
            "barrier" => CollectiveCall::Barrier,
            "bcast" => {
                let (count, root) = (self.parse_non_negative("the count")?, self.parse_root()?);
                CollectiveCall::Broadcast {
                    len: to_byte_len(count, self.parse_element_size()?)?,
                    root,
                }
            }
            "gatherv" => {
                let (local_count, counts) =
                    (self.parse_non_negative("the send count")?, self.parse_counts()?);
                let sent = vec![(
                    self.parse_root()?,
                    to_byte_len(local_count, self.parse_element_size()?)?,
                )];
                CollectiveCall::Alltoallw {
                    received: by_rank(self.parse_lens(&counts)?, sent[0].0),
                    sent,
                }
            }
            "scatterv" => {
                let (counts, local_count) =
                    (self.parse_counts()?, self.parse_non_negative("the receive count")?);
                let root = self.parse_root()?;
                let sent = by_rank(self.parse_lens(&counts)?, root);
                CollectiveCall::Alltoallw {
                    sent,
                    received: vec![(root, to_byte_len(local_count, self.parse_element_size()?)?)],
                }
            }
            "allgatherv" => {
                let (local_count, counts) =
                    (self.parse_non_negative("the send count")?, self.parse_counts()?);
                // Displacements may follow the datatypes, or replace them.
                let (remaining_count, size) = (self.words.clone().count(), self.parser.size);
                let has_types = remaining_count != size || remaining_count == 2;
                let mut element_size = || {
                    if has_types {
                        self.parse_element_size()
                    } else {
                        Ok(self.parser.default_element_size)
                    }
                };
                let (local_len, element_size) =
                    (to_byte_len(local_count, element_size()?)?, element_size()?);
                self.parse_optional(Self::parse_counts)?;
                let lens = counts
                    .iter()
                    .map(|&count| to_byte_len(count, element_size))
                    .collect::<ParseResult<Vec<_>>>()?;
                check_self_lens(local_len, lens[rank])?;
                CollectiveCall::Allgatherv { lens }
            }
            "alltoallv" => {
                let (_, sent) =
                    (self.parse_non_negative("the send buffer's size")?, self.parse_counts()?);
                let (_, received) =
                    (self.parse_non_negative("the receive buffer's size")?, self.parse_counts()?);
                let (sent, received) = (self.parse_lens(&sent)?, self.parse_lens(&received)?);
                check_self_lens(sent[rank], received[rank])?;
                CollectiveCall::Alltoallv { sent, received }
            }
            _ => self.parse_uniform_collective(name)?,
        })
    }

    fn parse_uniform_collective(&mut self, name: &str) -> ParseResult<CollectiveCall> {
        let (sent, received) = (
            self.parse_non_negative("the send count")?,
            self.parse_non_negative("the receive count")?,
        );
        let rank = self.parser.rank;
        let root = if name.starts_with("all") { rank } else { self.parse_root()? };
        let (sent, received) = (
            to_byte_len(sent, self.parse_element_size()?)?,
            to_byte_len(received, self.parse_element_size()?)?,
        );
        // With `MPI_IN_PLACE`, the trace has no length for the rank's own block.
        let (sent, received) = match (rank == root, name) {
            (true, "scatter") if received == 0 => (sent, sent),
            (true, _) if sent == 0 => (received, received),
            (true, _) => check_self_lens(sent, received).map(|()| (sent, received))?,
            (false, _) => (sent, received),
        };
        Ok(match name {
            "gather" => CollectiveCall::Gather { len: sent, root },
            "scatter" => CollectiveCall::Scatter { len: received, root },
            "allgather" => CollectiveCall::Allgather { len: sent },
            _ => CollectiveCall::Alltoall { len: sent },
        })
    }

    fn to_send_args(&self, to: i64, tag: i64, len: usize) -> ParseResult<Option<SendArgs>> {
        (to != PROC_NULL)
            .then(|| Ok(SendArgs { to: self.check_rank(to)?, tag: check_tag(tag)?, len }))
            .transpose()
    }

    fn to_recv_args(
        &self,
        from: i64,
        tag: i64,
        len: Option<usize>,
    ) -> ParseResult<Option<RecvArgs>> {
        let from = match from {
            PROC_NULL => return Ok(None),
            ANY_SOURCE => Source::Any,
            _ => Source::Rank(self.check_rank(from)?),
        };
        let tag = if tag == ANY_TAG { Tag::Any } else { Tag::Exactly(check_tag(tag)?) };
        Ok(Some(RecvArgs { from, tag, len }))
    }

    fn check_rank(&self, number: i64) -> ParseResult<usize> {
        let size = self.parser.size;
        let rank = usize::try_from(number).ok().filter(|&rank| rank < size);
        rank.ok_or_else(|| format!("there is no rank {number}: ranks go from 0 to {}", size - 1))
    }

    fn parse_source(&mut self) -> ParseResult<i64> {
        self.parse_integer("the source")
            .map(|from| if from == UNDEFINED { ANY_SOURCE } else { from })
    }

    fn parse_key(&mut self) -> ParseResult<RequestKey> {
        Ok([
            self.parse_source()?,
            self.parse_integer("the destination")?,
            self.parse_integer("the tag")?,
        ])
    }

    fn parse_root(&mut self) -> ParseResult<usize> {
        let root = self.parse_optional(|arguments| arguments.parse_integer("the root"))?;
        self.check_rank(root.unwrap_or(0))
    }

    /// Parses a datatype, and returns its size in bytes.
    fn parse_element_size(&mut self) -> ParseResult<usize> {
        let Some(number) =
            self.parse_optional(|arguments| arguments.parse_integer("the datatype"))?
        else {
            return Ok(self.parser.default_element_size);
        };
        if number == NULL_DATATYPE {
            return Ok(0);
        }
        let element_size =
            usize::try_from(number).ok().and_then(|number| DATATYPE_SIZES.get(number));
        element_size.map(|&element_size| element_size.into()).ok_or_else(|| {
            format!("there is no datatype {number}: they go from 0 to {}", DATATYPE_SIZES.len() - 1)
        })
    }

    fn parse_counts(&mut self) -> ParseResult<Vec<f64>> {
        (0..self.parser.size).map(|_| self.parse_non_negative("a rank's count")).collect()
    }

    /// Parses a datatype, and converts `counts` to bytes.
    fn parse_lens(&mut self, counts: &[f64]) -> ParseResult<Vec<usize>> {
        let element_size = self.parse_element_size()?;
        counts.iter().map(|&count| to_byte_len(count, element_size)).collect()
    }

    fn parse_optional<T>(
        &mut self,
        read: impl FnOnce(&mut Self) -> ParseResult<T>,
    ) -> ParseResult<Option<T>> {
        self.words.peek().is_some().then(|| read(self)).transpose()
    }

    fn parse_integer(&mut self, description: &str) -> ParseResult<i64> {
        match self.parse_number(description)? {
            number if number.fract() == 0.0 => Ok(number as i64),
            number => Err(format!("{description} is {number}, which is not whole")),
        }
    }

    fn parse_non_negative(&mut self, description: &str) -> ParseResult<f64> {
        match self.parse_number(description)? {
            number @ ..0.0 => Err(format!("{description} is {number}, which is negative")),
            number => Ok(number),
        }
    }

    fn parse_number(&mut self, description: &str) -> ParseResult<f64> {
        let word = self.words.next().ok_or_else(|| format!("{description} is missing"))?;
        let number = word.parse().ok().filter(|number: &f64| number.is_finite());
        number
            .ok_or_else(|| format!("{description} is {}, which is not a number", quote_input(word)))
    }
}

/// A fractional `count` is rounded down.
fn to_byte_len(count: f64, element_size: usize) -> ParseResult<usize> {
    let len = (count as usize).saturating_mul(element_size);
    let fits = len <= MAX_LEN;
    fits.then_some(len).ok_or_else(|| format!("{count:e} elements are more than {} bytes", MAX_LEN))
}

fn check_tag(tag: i64) -> ParseResult<u32> {
    u32::try_from(tag).map_err(|_| format!("the tag is {tag}, but tags go from 0 to {}", u32::MAX))
}

fn check_self_lens(sent: usize, received: usize) -> ParseResult<()> {
    let describe_mismatch =
        || format!("the rank sends itself {sent} bytes, but receives {received}");
    (sent == received).then_some(()).ok_or_else(describe_mismatch)
}

/// Quotes `word` for an error message, truncated and with control characters escaped.
pub fn quote_input(word: &str) -> String {
    const MAX_CHARS: usize = 80;
    let prefix: String = word.chars().take(MAX_CHARS).collect();
    format!("{prefix:?}{}", if prefix.len() < word.len() { "..." } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Parses `lines` as rank 1 of 3, and returns the last action.
    fn parse(lines: &str) -> ParseResult<Action> {
        let mut parser = Parser::new(1, 3);
        lines.lines().map(|line| parser.parse(line)).last().unwrap().map(|parsed| parsed.1)
    }

    #[test]
    fn counts_use_explicit_datatype_or_default_from_init() {
        for (lines, len) in [
            ("send 0 7 1e3", 1000),
            ("SEND 0 7 2.9 1", 8),
            ("init x\nsend 0 7 10", 80),
            ("init x\nsend 0 7 10 2", 10),
            ("send 0 7 1 27", 32),
        ] {
            assert_eq!(parse(lines), Ok(Action::Send(SendArgs { to: 0, tag: 7, len }, None)));
        }
    }

    #[test]
    fn wildcards_and_null_rank_use_simgrid_constants() {
        let any = RecvArgs { from: Source::Any, tag: Tag::Any, len: None };
        assert_eq!(parse("irecv -333 -444 -1"), Ok(Action::Receive(any, Some([-555, 1, -444]))));
        assert_eq!(parse("isend -666 0 5"), Ok(Action::NoOp));
    }

    #[test]
    fn collective_arguments_are_in_simgrid_order() {
        use CollectiveCall::*;
        for (line, collective, flops) in [
            (
                "reduce 5 1e9 2 1",
                Reduce { len: 20, element_size: 4, scope: ResultScope::Root(2) },
                1e9,
            ),
            ("allgather 0 2 -1 1", Allgather { len: 8 }, 0.0),
            ("gather 2 0 0 0 -1", Gather { len: 16, root: 0 }, 0.0),
            (
                "gatherv 4 3 4 5 1",
                Alltoallw { sent: vec![(1, 4)], received: vec![(0, 3), (1, 4), (2, 5)] },
                0.0,
            ),
            ("scatterv 0 0 0 6 2 1 1", Alltoallw { sent: vec![], received: vec![(2, 24)] }, 0.0),
            ("allgatherv 2 1 2 3 0 1 3", Allgatherv { lens: vec![1, 2, 3] }, 0.0),
            ("allgatherv 2 1 2 3 3 3 0 1 3", Allgatherv { lens: vec![2, 4, 6] }, 0.0),
            (
                "alltoallv 99 1 2 3 99 4 2 6",
                Alltoallv { sent: vec![1, 2, 3], received: vec![4, 2, 6] },
                0.0,
            ),
            ("reducescatter 1 2 3 7 3", ReduceScatter { lens: vec![2, 4, 6] }, 7.0),
        ] {
            assert_eq!(parse(line), Ok(Action::Collective(collective, flops)), "{line}");
        }
    }

    #[test]
    fn invalid_line_is_rejected_with_cause() {
        for (line, cause) in [
            ("sned 0 0 1", "no action \"sned\""),
            ("send 0 0", "the count is missing"),
            ("send 3 0 1", "no rank 3"),
            ("send 0 -1 1", "the tag is -1"),
            ("send 0 0 1,5", "not a number"),
            ("send 0 0 nan", "not a number"),
            ("send 0 0 1e300", "more than"),
            ("send 0 0 1 60", "no datatype 60"),
            ("send 0 0 1 1 1", "too many"),
            ("send 0.5 0 1", "not whole"),
            ("compute -1", "negative"),
            ("alltoall 1 2", "sends itself 1 bytes, but receives 2"),
        ] {
            assert!(parse(line).unwrap_err().contains(cause), "{line}: {:?}", parse(line));
        }
    }
}
