//! `MPI_Status`. Its internal fields are the byte count, and whether the operation was cancelled.

use farside::ErrorKind;

use crate::abi::*;
use crate::error::MpiError;

impl Status {
    pub(crate) const EMPTY: Self =
        Self { source: ANY_SOURCE, tag: ANY_TAG, error: SUCCESS, internal: [0; 5] };
    pub(crate) const CANCELLED: Self = Self { internal: [0, 0, 1, 0, 0], ..Self::EMPTY };
    pub(crate) const FROM_PROC_NULL: Self = Self { source: PROC_NULL, ..Self::EMPTY };

    /// `first_remote_rank` is subtracted from the source, to give a rank of the remote group.
    #[inline(always)]
    pub(crate) fn from_farside(status: farside::Status, first_remote_rank: usize) -> Self {
        let source = status.source.wrapping_sub(first_remote_rank) as Int;
        let internal = [0, 0, status.cancelled.into(), 0, 0];
        Self { source, tag: status.tag as Int, error: SUCCESS, internal }.with_bytes(status.bytes)
    }

    /// [`Status::from_farside`] for the result of a receive. An error keeps any status.
    #[inline(always)]
    pub(crate) fn from_result(
        result: farside::Result<farside::Status>,
        first_remote_rank: usize,
    ) -> Result<Self> {
        match result {
            Ok(status) => Ok(Self::from_farside(status, first_remote_rank)),
            Err(error) => Err(MpiError::from_receive(error, first_remote_rank)),
        }
    }

    /// The status of a truncated receive, whose count is that of the full buffer.
    pub(crate) fn from_truncation(
        error: &farside::Error,
        first_remote_rank: usize,
    ) -> Option<Self> {
        let ErrorKind::Truncated { buffer, .. } = error.kind() else { return None };
        let (source, tag) = error.source_and_tag()?;
        let source = source.wrapping_sub(first_remote_rank) as Int;
        Some(Self { source, tag: tag as Int, ..Self::EMPTY }.with_bytes(buffer))
    }

    #[inline]
    fn with_bytes(mut self, bytes: usize) -> Self {
        self.internal[..2].copy_from_slice(&bytemuck::cast::<_, [Int; 2]>(bytes));
        self
    }

    fn bytes(self) -> usize {
        bytemuck::cast([self.internal[0], self.internal[1]])
    }
}

impl Out<Status> {
    /// Writes `status` except for `MPI_ERROR`, unless `self` is `MPI_STATUS_IGNORE`.
    #[inline(always)]
    pub(crate) fn fill(self, status: Status) -> Result<()> {
        if self.address() == STATUS_IGNORE {
            Ok(())
        } else {
            self.update(|old| *old = Status { error: old.error, ..status })
        }
    }

    /// [`fill`](Self::fill) with the status of `result`, also if it is an error that has one.
    #[inline(always)]
    pub(crate) fn fill_from(self, result: Result<Status>) -> Result<()> {
        match result {
            Ok(status) => self.fill(status),
            Err(error) => self.fill_from_error(error),
        }
    }

    #[cold]
    #[inline(never)]
    fn fill_from_error(self, error: MpiError) -> Result<()> {
        if let Some(status) = error.get_status() {
            self.fill(status)?;
        }
        Err(error)
    }

    #[inline(always)]
    pub(crate) fn fill_error(self, code: Int) -> Result<()> {
        if self.address() == STATUSES_IGNORE {
            Ok(())
        } else {
            self.update(|status| status.error = code)
        }
    }

    #[inline(always)]
    fn update(self, update: impl FnOnce(&mut Status)) -> Result<()> {
        let mut status = self.read()?;
        update(&mut status);
        self.write(status)
    }
}

fn get_elements<N: Number>(status: In<Status>, datatype: Datatype, result: Out<N>) -> Result<()> {
    result.write(N::from_or_undefined(
        datatype
            .get()?
            .count_elements(status.read()?.bytes())
            .map_or(UNDEFINED.into(), |count| count as i64),
    ))
}

fn set_elements(status: Out<Status>, datatype: Datatype, count: impl Number) -> Result<()> {
    let bytes = datatype.get()?.measure_elements(count.to_usize(ERR_COUNT)?)?;
    status.update(|status| *status = status.with_bytes(bytes))
}

calls! {
    large fn Get_count(status: In<Status>, datatype: Datatype, result: Out<N>) [] {
        let count = match (status.read()?.bytes(), datatype.get()?.size) {
            (0, _) => 0,
            // A 64-bit division takes longer than the rest of the call.
            (bytes, size) if size.is_power_of_two() && bytes & (size - 1) == 0 => (bytes >> size.ilog2()) as i64,
            (bytes, size) if bytes.is_multiple_of(size) => (bytes / size) as i64,
            _ => UNDEFINED.into(),
        };
        result.write(N::from_or_undefined(count))?
    }
    large fn Get_elements(status: In<Status>, datatype: Datatype, result: Out<N>) [] { get_elements(status, datatype, result)? }
    fn Get_elements_x(status: In<Status>, datatype: Datatype, result: Out<Count>) [] { get_elements(status, datatype, result)? }
    fn Test_cancelled(status: In<Status>, flag: Out<Int>) [] { flag.write(status.read()?.internal[2])? }
    fn Status_get_source(status: In<Status>, result: Out<Int>) [] { result.write(status.read()?.source)? }
    fn Status_get_tag(status: In<Status>, result: Out<Int>) [] { result.write(status.read()?.tag)? }
    fn Status_get_error(status: In<Status>, result: Out<Int>) [] { result.write(status.read()?.error)? }
    fn Status_set_source(status: Out<Status>, source: Int) [] { status.update(|status| status.source = source)? }
    fn Status_set_tag(status: Out<Status>, tag: Int) [] { status.update(|status| status.tag = tag)? }
    fn Status_set_error(status: Out<Status>, error: Int) [] { status.update(|status| status.error = error)? }
    fn Status_set_cancelled(status: Out<Status>, flag: Int) [] { status.update(|status| status.internal[2] = (flag != 0).into())? }
    large fn Status_set_elements(status: Out<Status>, datatype: Datatype, count: N) [] { set_elements(status, datatype, count)? }
    fn Status_set_elements_x(status: Out<Status>, datatype: Datatype, count: Count) [] { set_elements(status, datatype, count)? }
    fn Status_c2f(status: In<Status>, result: Out<Fint>) [] {
        let Status { source, tag, error, internal } = status.read()?;
        result.write_all([source, tag, error].into_iter().chain(internal))?
    }
    fn Status_f2c(fields: In<Fint>, result: Out<Status>) [] {
        let fields = fields.as_slice(F_STATUS_SIZE as usize)?;
        result.write(Status { source: fields[0], tag: fields[1], error: fields[2], internal: std::array::from_fn(|index| fields[3 + index]) })?
    }
}
