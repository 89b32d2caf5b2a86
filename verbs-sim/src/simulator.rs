//! Starts and stops the device thread.

use std::ffi::OsString;
use std::io::{self, PipeWriter, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::{env, fs, iter};

use tempfile::TempDir;

use crate::device::{self, Server};
use crate::monitor::{Counts, DIRECTORY_VARIABLE};
use crate::profile::{PROFILE_FILE_NAME, Profile};
use crate::sysfs;

const LIBRARY_FILE_NAME: &str = "libfarside_verbs_sim.so";

/// A running simulated device. Dropping it stops the device and removes its files.
pub struct Simulator {
    /// `None` once it has been joined.
    thread: Option<JoinHandle<Result<Vec<Counts>, String>>>,
    stop_pipe: PipeWriter,
    directory: TempDir,
}

impl Simulator {
    /// Starts a device with the space-separated `options`. `seed` selects its delays.
    ///
    /// # Errors
    /// If an option is invalid, or if memory cannot be pinned and `options` lacks `unpinned`.
    pub fn start(options: &str, seed: u64) -> Result<Self, String> {
        let profile = Profile::parse(options)?;
        if !profile.is_unpinned {
            device::check_pinning()?;
        }
        Self::start_thread(options, profile, seed)
            .map_err(|error| format!("cannot start the simulated verbs device: {error}"))
    }

    fn start_thread(options: &str, profile: Profile, seed: u64) -> io::Result<Self> {
        let directory = TempDir::with_prefix("verbs-sim-")?;
        fs::write(directory.path().join(PROFILE_FILE_NAME), options)?;
        sysfs::create_tree(directory.path(), &profile)?;
        let (stop_reader, stop_pipe) = io::pipe()?;
        let server = Server::bind(directory.path(), stop_reader, profile, seed)?;
        let thread = thread::Builder::new().name("verbs-sim".into()).spawn(|| server.run())?;
        Ok(Self { thread: Some(thread), stop_pipe, directory })
    }

    /// Returns the environment variables with which a process uses this device.
    ///
    /// # Panics
    /// If the shared object is not in this program's target directory.
    pub fn get_environment(&self) -> [(&'static str, OsString); 2] {
        let directory = self.get_directory();
        let link = directory.join("libibverbs.so.1");
        if !link.exists() {
            symlink(find_library(), link).unwrap();
        }
        let inherited = env::var_os("LD_LIBRARY_PATH");
        let paths = iter::once(directory.into()).chain(inherited.iter().flat_map(env::split_paths));
        [
            (DIRECTORY_VARIABLE, directory.into()),
            ("LD_LIBRARY_PATH", env::join_paths(paths).unwrap()),
        ]
    }

    pub(crate) fn get_directory(&self) -> &Path {
        self.directory.path()
    }

    /// Stops the device, and returns the counts of each process that opened it, ordered by rank.
    ///
    /// # Errors
    /// The violations of the verbs specification that the device detected, one per line.
    pub fn finish(mut self) -> Result<Vec<Counts>, String> {
        self.stop_thread()
    }

    fn stop_thread(&mut self) -> Result<Vec<Counts>, String> {
        let Some(thread) = self.thread.take() else { return Ok(Vec::new()) };
        // The write fails only if the thread has panicked, which `join` reports.
        let _ = self.stop_pipe.write_all(&[0]);
        thread.join().unwrap_or_else(|_| Err("the simulated verbs device panicked".into()))
    }
}

impl Drop for Simulator {
    fn drop(&mut self) {
        if let Err(violations) = self.stop_thread() {
            eprintln!("{violations}");
        }
    }
}

/// Cargo builds the shared object with this crate, but does not tell a dependent test its path.
fn find_library() -> PathBuf {
    let find_newest = |directory: &Path| {
        let builds = fs::read_dir(directory.join("build").join(env!("CARGO_PKG_NAME")));
        let outputs = builds.into_iter().flatten().flatten().map(|build| build.path().join("out"));
        let paths = outputs.chain([directory.into()]).map(|output| output.join(LIBRARY_FILE_NAME));
        paths.filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path))).max()
    };
    let program = env::current_exe().unwrap();
    let (_, path) = program.ancestors().find_map(find_newest).unwrap_or_else(|| {
        panic!("{LIBRARY_FILE_NAME} is not in the target directory of {}", program.display())
    });
    path
}
