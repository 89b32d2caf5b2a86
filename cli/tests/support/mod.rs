//! Helpers that run the `farside` command.

use std::path::Path;
use std::process::Command;

pub const FARSIDE: &str = env!("CARGO_BIN_EXE_farside");
/// Files that users may have stored, one for each format version.
pub const STORED_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stored");

/// Builds a command from `arguments`, which are separated by spaces.
pub fn build_farside_command(directory: impl AsRef<Path>, arguments: &str) -> Command {
    let mut command = Command::new(FARSIDE);
    command.current_dir(directory).args(arguments.split(' ')).env("FARSIDE_TIMEOUT", "2m");
    command
}

pub fn capture_stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn assert_fails_with(command: &mut Command, causes: &[&str]) {
    let output = command.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(matches!(output.status.code(), Some(1 | 2)), "{command:?}: {output:?}");
    assert!(causes.iter().all(|cause| errors.contains(cause)), "{command:?}: {errors}");
}
