//! Probes, matched probes, and receives that allocate their buffer.

use bytemuck::Pod;
use farside_core::{Buffer, Result};

use super::completion::spawn_recv_request;
use super::requeue::ReceiveOutput;
use super::{Communicator, MaybeDangling, Message, Produced, Raw, Request, Source, Status, Tag};
use crate::engine::OpResult;
use crate::runtime::ExecutionMode;

/// The request of a receive that allocates its buffer `B`.
#[doc(alias = "AllocatingRecv")]
pub type Incoming<B> = Request<Produced<(B, Status)>>;

impl Communicator {
    /// Blocks until a message that matches `from` and `tag` has arrived, and returns its status
    /// without receiving it. If other threads receive too, use [`mprobe`](Communicator::mprobe).
    ///
    /// # Errors
    /// `InvalidInput` if `from` is out of range, or a [communication
    /// error](crate::Communicator#communication-errors).
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     if world.rank() == 0 {
    ///         world.send(&[1u32, 2, 3], 1, 7)?;
    ///     } else {
    ///         let status = world.probe(0, farside::Tag::Any)?;
    ///         let mut buffer = vec![0u32; status.count::<u32>()];
    ///         world.recv(&mut buffer, status.source, status.tag)?;
    ///         assert_eq!(buffer, [1, 2, 3]);
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    #[doc(alias = "MPI_Probe")]
    pub fn probe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Status> {
        let spec = self.create_match_spec(from.into(), tag.into())?;
        let started = self.engine_ref().with_locked(
            #[inline(always)]
            move |state| {
                state.start_blocking_probe(
                    spec,
                    #[inline(always)]
                    move |engine| engine.start_probe(spec),
                )
            },
        );
        Status::from_result(self.engine_ref().wait(started))
    }

    /// [`probe`](Communicator::probe) that returns `None` instead of blocking.
    ///
    /// # Errors
    /// As for [`probe`](Communicator::probe).
    #[doc(alias = "MPI_Iprobe")]
    pub fn iprobe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Option<Status>> {
        let spec = self.create_match_spec(from.into(), tag.into())?;
        let try_probe = || self.engine_ref().with_locked(|state| state.engine.try_probe(spec));
        let found = try_probe()?.map(Ok).or_else(|| {
            self.progress();
            try_probe().transpose()
        });
        Ok(found.transpose()?.map(Status::from))
    }

    /// [`probe`](Communicator::probe) as a request.
    ///
    /// # Errors
    /// As for [`probe`](Communicator::probe).
    ///
    /// # Cancel safety
    /// Cancel safe: it consumes no message.
    pub fn rprobe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Request<Raw>> {
        let spec = self.create_match_spec(from.into(), tag.into())?;
        let started = self.engine_ref().with_locked(|state| state.engine.start_probe(spec));
        Ok(Request::new(self.engine_ref(), started, MaybeDangling::new(Raw)))
    }

    /// Blocks until a message that matches `from` and `tag` has arrived, and removes it from
    /// matching.
    ///
    /// # Errors
    /// As for [`probe`](Communicator::probe).
    #[doc(alias = "MPI_Mprobe")]
    pub fn mprobe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Message> {
        let spec = self.create_match_spec(from.into(), tag.into())?;
        let (engine_ref, (key, started)) = self.engine_ref().clone_with(|state| {
            state.start_blocking_probe(spec, |engine| {
                let (key, started) = engine.start_matched_probe(spec);
                (key, engine.trace_matched_probe(spec, started))
            })
        });
        let mut message = Message::new(engine_ref, key, OpResult::NONE);
        message.status = self.engine_ref().wait(started)?.into();
        Ok(message)
    }

    /// [`mprobe`](Communicator::mprobe) that returns `None` instead of blocking.
    ///
    /// # Errors
    /// As for [`probe`](Communicator::probe).
    #[doc(alias = "MPI_Improbe")]
    pub fn improbe(&self, from: impl Into<Source>, tag: impl Into<Tag>) -> Result<Option<Message>> {
        let (from, tag) = (from.into(), tag.into());
        if self.iprobe(from, tag)?.is_none() {
            return Ok(None);
        }
        let (engine_ref, spec) = (self.engine_ref(), self.create_match_spec(from, tag)?);
        // Another thread may have received the message since `iprobe`.
        let matched = engine_ref.with_locked(|state| {
            let matched = state.engine.try_matched_probe(spec);
            matched.map(|matched| {
                matched.map(|(key, started)| (key, state.engine.trace_matched_probe(spec, started)))
            })
        })?;
        matched
            .map(|(key, started)| {
                engine_ref.wait(started).map(|result| Message::new(engine_ref.clone(), key, result))
            })
            .transpose()
    }

    /// [`mprobe`](Communicator::mprobe) as a request.
    ///
    /// # Errors
    /// As for [`probe`](Communicator::probe).
    ///
    /// # Cancel safety
    /// Cancel safe, as [`irecv`](Communicator::irecv) is.
    pub fn rmprobe(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Request<Produced<Message>>> {
        self.spawn_matched_probe(from.into(), tag.into(), |message| async { Ok(message) })
    }

    /// Receives a message of any length into a new vector. To check the length first, use
    /// [`mprobe`](Communicator::mprobe).
    ///
    /// # Errors
    /// As for [`probe`](Communicator::probe). `PartialElement` if the length is not a multiple of
    /// the size of `T`, and `OutOfMemory` if the allocation fails; both consume the message.
    ///
    /// # Examples
    /// ```
    /// farside::local(2, |world| {
    ///     if world.rank() == 0 {
    ///         world.send(b"any length", 1, 0)?;
    ///     } else {
    ///         assert_eq!(world.recv_vec::<u8>(0, 0)?.0, b"any length");
    ///     }
    ///     Ok(())
    /// })?;
    /// # Ok::<(), farside::Error>(())
    /// ```
    pub fn recv_vec<T: Pod>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<(Vec<T>, Status)> {
        self.mprobe(from, tag)?.into_vec()
    }

    /// [`recv_vec`](Communicator::recv_vec) without blocking.
    ///
    /// # Errors
    /// As for [`recv_vec`](Communicator::recv_vec).
    ///
    /// # Cancel safety
    /// Cancel safe, as [`irecv`](Communicator::irecv) is.
    pub fn irecv_vec<T: Pod + Send>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Incoming<Vec<T>>> {
        self.spawn_matched_probe(from.into(), tag.into(), |message| {
            message.recv_new_vec(ExecutionMode::Task)
        })
    }

    /// [`recv_vec`](Communicator::recv_vec) into library memory. If a rank on this node sent the
    /// message with [`hand_over`](Communicator::hand_over), the result is that buffer, with no
    /// copy.
    ///
    /// # Errors
    /// As for [`recv_vec`](Communicator::recv_vec).
    pub fn recv_buffer<T: Pod>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<(Buffer<T>, Status)> {
        self.mprobe(from, tag)?.into_buffer()
    }

    /// [`recv_buffer`](Communicator::recv_buffer) without blocking.
    ///
    /// # Errors
    /// As for [`recv_vec`](Communicator::recv_vec).
    ///
    /// # Cancel safety
    /// Cancel safe, as [`irecv`](Communicator::irecv) is.
    pub fn irecv_buffer<T: Pod + Send>(
        &self,
        from: impl Into<Source>,
        tag: impl Into<Tag>,
    ) -> Result<Incoming<Buffer<T>>> {
        self.spawn_matched_probe(from.into(), tag.into(), |message| {
            message.recv_new_buffer(ExecutionMode::Task)
        })
    }

    /// Returns a request that passes the matched message to `receive`. It can be cancelled until a
    /// message has matched.
    fn spawn_matched_probe<T: ReceiveOutput, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        from: Source,
        tag: Tag,
        receive: impl FnOnce(Message) -> F + Send + 'static,
    ) -> Result<Request<Produced<T>>> {
        let (engine_ref, spec) = (self.engine_ref(), self.create_match_spec(from, tag)?);
        let (id, key, started) = engine_ref.with_locked(|state| {
            let (id, key, started) = state.engine.start_matched_probe_request(spec);
            (id, key, state.engine.trace_matched_probe(spec, started))
        });
        let message = Message::new(engine_ref.clone(), key, OpResult::NONE);
        Ok(spawn_recv_request(engine_ref, id, async move {
            receive(message.wait_for_match(ExecutionMode::Task, started).await?).await
        }))
    }
}
