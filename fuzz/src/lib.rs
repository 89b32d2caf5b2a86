//! The bodies of the fuzz targets. No input may cause a panic, a hang or an invalid memory access.

mod echo;
mod frames;
mod handshake;
mod pmi;

pub use frames::fuzz_frames;
pub use handshake::fuzz_handshake;
pub use pmi::fuzz_pmi;

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    /// Runs `target` on the inputs in `findings/NAME`, which once made it fail, and on random ones.
    fn run_target(name: &str, target: fn(&[u8])) {
        let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("findings").join(name);
        fs::read_dir(directory)
            .into_iter()
            .flatten()
            .for_each(|file| target(&fs::read(file.unwrap().path()).unwrap()));
        let mut random = fastrand::Rng::with_seed(1);
        (0..300).for_each(|len| {
            target(&(0..len).map(|_| random.u8(..) >> random.u8(..8)).collect::<Vec<_>>())
        });
    }

    #[test]
    fn frames_target_accepts_stored_and_random_inputs() {
        run_target("frames", super::fuzz_frames);
    }

    #[test]
    fn handshake_target_accepts_stored_and_random_inputs() {
        run_target("handshake", super::fuzz_handshake);
    }

    #[test]
    fn pmi_target_accepts_stored_and_random_inputs() {
        run_target("pmi", super::fuzz_pmi);
    }
}
