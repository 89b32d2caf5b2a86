//! CPU affinity masks of any length. `cpu_set_t` holds 1,024 CPUs, and `sched_getaffinity` rejects
//! it on a kernel with more possible CPUs than that, however few are online.

use std::ffi::c_ulong;
use std::io;

const WORD_BITS: usize = c_ulong::BITS as usize;
/// Far above the kernel's largest `NR_CPUS`, which is 8,192.
const MAX_CPU_COUNT: usize = 1 << 20;

/// A set of CPU numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuSet {
    /// The last word is not zero, so that equal sets compare equal.
    words: Vec<c_ulong>,
}

impl CpuSet {
    /// The CPUs that the calling thread may run on.
    pub fn read_affinity() -> io::Result<Self> {
        let mut words: Vec<c_ulong> = vec![0; libc::CPU_SETSIZE as usize / WORD_BITS];
        // SAFETY: `words` is writable for the length that is passed.
        while unsafe { libc::sched_getaffinity(0, size_of_val(&*words), words.as_mut_ptr().cast()) }
            != 0
        {
            let error = io::Error::last_os_error();
            if error.raw_os_error() != Some(libc::EINVAL)
                || words.len() * WORD_BITS >= MAX_CPU_COUNT
            {
                return Err(error);
            }
            words.resize(2 * words.len(), 0);
        }
        words.truncate(words.iter().rposition(|&word| word != 0).map_or(0, |last| last + 1));
        Ok(Self { words })
    }

    /// Restricts the calling thread to these CPUs. It does not allocate, so it is safe after
    /// `fork`.
    pub fn set_affinity(&self) -> io::Result<()> {
        let words = self.words.as_slice();
        // SAFETY: `words` is readable for the length that is passed.
        match unsafe { libc::sched_setaffinity(0, size_of_val(words), words.as_ptr().cast()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Whether `cpu` is a member.
    pub fn contains(&self, cpu: usize) -> bool {
        self.words.get(cpu / WORD_BITS).is_some_and(|word| word >> (cpu % WORD_BITS) & 1 == 1)
    }

    /// The number of members.
    pub fn count(&self) -> u32 {
        self.words.iter().map(|word| word.count_ones()).sum()
    }

    /// The members, in ascending order.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.words.len() * WORD_BITS).filter(|&cpu| self.contains(cpu))
    }
}

impl FromIterator<usize> for CpuSet {
    fn from_iter<I: IntoIterator<Item = usize>>(cpus: I) -> Self {
        let mut words = Vec::new();
        for cpu in cpus {
            words.resize(words.len().max(cpu / WORD_BITS + 1), 0);
            words[cpu / WORD_BITS] |= 1 << (cpu % WORD_BITS);
        }
        Self { words }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_holds_cpus_above_1024() {
        let cpus = CpuSet::from_iter([8191, 0, 1024, 1024]);
        assert_eq!((cpus.iter().collect::<Vec<_>>(), cpus.count()), (vec![0, 1024, 8191], 3));
        assert!(!cpus.contains(1023) && !cpus.contains(8192));
    }

    #[test]
    fn the_affinity_that_was_set_is_read_back() {
        let last_cpu = CpuSet::from_iter(CpuSet::read_affinity().unwrap().iter().next_back());
        last_cpu.set_affinity().unwrap();
        assert_eq!(CpuSet::read_affinity().unwrap(), last_cpu);
    }
}
