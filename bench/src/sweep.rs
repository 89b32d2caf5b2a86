//! Runs tests over a range of sizes.

use std::collections::HashMap;

use farside::{Error, Result, World};

use crate::harness::{Method, Run, compute_percentile};
use crate::results::{Machine, Point, Results};
use crate::workload::Workload;
use crate::{MAX_BYTES, Memory, Test, units};

/// The tests, sizes and memory to measure.
pub struct Sweep {
    /// In the order of the results.
    pub tests: Vec<Test>,
    /// In bytes; powers of two if empty. A test skips sizes that are not multiples of its element.
    pub sizes: Vec<usize>,
    /// `None` selects both kinds of memory.
    pub memory: Option<Memory>,
    /// How often each case is measured. Passes are separated in time, so their spread shows the noise.
    pub passes: usize,
}

/// A workload's name, with its memory and size. Tests that share one are measured once.
type Key = (&'static str, Memory, usize);

#[derive(Default)]
struct Samples {
    all: Vec<f64>,
    medians: Vec<f64>,
    transfer_only_ns: Vec<f64>,
    operations_per_sample: u64,
}

impl Sweep {
    /// Fails unless `rank_count` ranks can run this sweep.
    pub fn check(&self, rank_count: usize) -> Result<()> {
        if rank_count < 2 {
            return Err(Error::invalid_input(format_args!(
                "a benchmark needs at least 2 ranks, not {rank_count}"
            )));
        }
        if let Some(bytes) = self.sizes.iter().find(|&bytes| !(1..=MAX_BYTES).contains(bytes)) {
            return Err(Error::invalid_input(format_args!(
                "sizes go from 1 to {MAX_BYTES} bytes, not {bytes}"
            )));
        }
        match self.tests.first().filter(|_| self.list_cases().is_empty()) {
            Some(test @ Test { name, .. }) if self.list_memories(test).next().is_none() => {
                Err(Error::invalid_input(format_args!("{name} runs only on library memory")))
            }
            Some(Test { name, workload: Workload { element_size, max_bytes, .. }, .. }) => {
                Err(match element_size {
                    _ if element_size == max_bytes => Error::invalid_input(format_args!(
                        "the size of {name} must be {element_size}"
                    )),
                    1 => Error::invalid_input(format_args!(
                        "the size of {name} must be at most {max_bytes}"
                    )),
                    _ => Error::invalid_input(format_args!(
                        "the size of {name} must be a multiple of {element_size}"
                    )),
                })
            }
            None => Ok(()),
        }
    }

    fn list_memories(&self, test: &Test) -> impl Iterator<Item = Memory> {
        let requested = test.memory.or(self.memory);
        [Memory::Library, Memory::Heap].into_iter().filter(move |&memory| {
            requested.is_none_or(|kind| kind == memory) && test.workload.supports_memory(memory)
        })
    }

    fn list_cases(&self) -> Vec<(Test, Key)> {
        let mut cases = Vec::new();
        for &test in &self.tests {
            let mut sizes = self.sizes.clone();
            if sizes.is_empty() {
                sizes.extend((0..=test.workload.default_max_bytes.ilog2()).map(|power| 1 << power));
            }
            sizes.retain(|&bytes| test.workload.supports_size(bytes));
            sizes.sort_unstable();
            sizes.dedup();
            for memory in self.list_memories(&test) {
                let is_listed =
                    |(listed, key): &(Test, Key)| listed.name == test.name && key.1 == memory;
                if !cases.iter().any(is_listed) {
                    cases.extend(
                        sizes.iter().map(|&bytes| (test, (test.workload.name, memory, bytes))),
                    );
                }
            }
        }
        cases
    }

    /// Returns the nanoseconds per operation of the first case, timed as in the MPI baseline.
    /// Collective.
    pub fn time_first_case(&self, world: &World) -> Result<f64> {
        self.check(world.size())?;
        let (test, (_, memory, bytes)) = *self
            .list_cases()
            .first()
            .ok_or_else(|| Error::invalid_input("the sweep has no test"))?;
        let mut timing =
            test.workload.measure(memory, Run { world, bytes, method: Method::Batches })?;
        Ok(compute_percentile(&mut timing.samples, 0.5))
    }

    /// Runs the sweep. Collective; only the results on rank 0 are meaningful. Before each case,
    /// `on_progress` receives the completed fraction and a label.
    pub fn run(
        &self,
        world: &World,
        mut on_progress: impl FnMut(f64, &str) -> Result<()>,
    ) -> Result<Results> {
        self.check(world.size())?;
        let (cases, route, machines) =
            (self.list_cases(), world.route(1)?, Machine::gather(world)?);
        let (mut measured, mut completed_count) = (HashMap::<Key, Samples>::new(), 0);
        for pass in 0..self.passes {
            for (test, key @ (_, memory, bytes)) in cases.iter().copied() {
                let samples = measured.entry(key).or_default();
                if samples.medians.len() == pass {
                    let label =
                        format!("{route} {} {} {memory}", test.name, units::format_size(bytes));
                    on_progress(
                        completed_count as f64 / (self.passes * cases.len()) as f64,
                        &label,
                    )?;
                    let mut timing = test
                        .workload
                        .measure(memory, Run { world, bytes, method: Method::Laps })?;
                    samples.medians.push(compute_percentile(&mut timing.samples, 0.5));
                    samples.all.append(&mut timing.samples);
                    samples.transfer_only_ns.extend(timing.transfer_only_ns);
                    samples.operations_per_sample =
                        samples.operations_per_sample.max(timing.operations_per_sample);
                }
                completed_count += 1;
            }
        }
        let point = |(test, key @ (_, memory, bytes)): (Test, Key)| {
            let Samples { all, medians, transfer_only_ns, operations_per_sample } =
                measured.entry(key).or_default();
            Point {
                test: test.name.into(),
                metric: test.metric,
                route: route.into(),
                memory,
                ranks: world.size(),
                bytes,
                median_ns: compute_percentile(all, 0.5),
                p99_ns: compute_percentile(all, 0.99),
                pass_medians_ns: medians.clone(),
                alone_ns: (!transfer_only_ns.is_empty())
                    .then(|| compute_percentile(transfer_only_ns, 0.5)),
                samples: all.len(),
                operations_per_sample: *operations_per_sample,
            }
        };
        Ok(Results::new(machines, cases.into_iter().map(point).collect()))
    }
}
