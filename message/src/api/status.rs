use farside_core::{Error, ErrorKind, Result};

use crate::engine::OpResult;

/// The source, tag and length of a completed operation.
#[doc(alias = "MPI_Status")]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The sender of a received message. For any other operation, its destination or target rank.
    pub source: usize,
    /// The message's tag, or zero.
    pub tag: u32,
    /// The number of bytes.
    pub bytes: usize,
    /// Whether the operation was cancelled. If so it transferred nothing, and the other fields are
    /// zero.
    pub cancelled: bool,
}

impl Status {
    #[inline(always)]
    pub(super) fn from_result(result: Result<OpResult>) -> Result<Self> {
        match result {
            Ok(op_result) => Ok(op_result.into()),
            Err(error) if error.kind() == ErrorKind::Cancelled => {
                Ok(Self { cancelled: true, ..OpResult::NONE.into() })
            }
            Err(error) => Err(error),
        }
    }

    /// Fails if a received message ends inside an element of `element_size` bytes.
    #[inline(always)]
    pub(super) fn check_elements(self, element_size: usize) -> Result<Self> {
        // If `element_size` is not a constant, a division would slow down a small receive.
        let remainder = match element_size.is_power_of_two() {
            true => self.bytes & (element_size - 1),
            false => self.bytes.checked_rem(element_size).unwrap_or(0),
        };
        if remainder == 0 {
            return Ok(self);
        }
        Err(create_partial_element_error(self.source, self.tag, self.bytes, element_size))
    }

    /// The number of whole `T`s in [`bytes`](Status::bytes).
    #[doc(alias = "MPI_Get_count")]
    pub fn count<T>(&self) -> usize {
        self.bytes.checked_div(size_of::<T>()).unwrap_or(0)
    }
}

#[cold]
fn create_partial_element_error(source: usize, tag: u32, message: usize, element: usize) -> Error {
    let text = format_args!(
        "the message from rank {source} with tag {tag} has {message} bytes, which is not a multiple of the \
         buffer's element size of {element} bytes; check that the sender and the receiver use the same type"
    );
    Error::new(ErrorKind::PartialElement { message, element }, text)
        .with_source_and_tag(source, tag)
}

impl From<OpResult> for Status {
    #[inline]
    fn from(op_result: OpResult) -> Self {
        Self {
            source: op_result.rank() as usize,
            tag: op_result.tag(),
            bytes: op_result.value as usize,
            cancelled: false,
        }
    }
}
