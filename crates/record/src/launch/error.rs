//! Failures to start a command.

/// Why a command could not start.
#[derive(Debug, thiserror::Error)]
#[error("cannot run `{command}`: {cause}")]
pub struct LaunchError {
    command: String,
    cause: String,
    exit_code: u8,
}

impl LaunchError {
    /// As a shell has it: 127 when something was not found, otherwise 126.
    pub fn exit_code(&self) -> u8 {
        self.exit_code
    }

    pub(super) fn new(command: &std::ffi::OsStr, cause: impl ToString) -> Self {
        Self {
            command: command.to_string_lossy().into_owned(),
            cause: cause.to_string(),
            exit_code: 126,
        }
    }

    pub(super) fn not_found(command: &std::ffi::OsStr, cause: impl ToString) -> Self {
        Self {
            exit_code: 127,
            ..Self::new(command, cause)
        }
    }
}
