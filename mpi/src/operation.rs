//! Predefined and user-defined reduction operations, applied to packed bytes.

use std::sync::{Arc, Mutex};

use farside::{RecvBuffer, Reduction, ScalarKind, Segments, SendBuffer, Span};

use crate::abi::*;
use crate::datatype::Type;
use crate::datatype::packing::{Packed, copy_segments};
use crate::error::MpiError;
use crate::object::lock;

#[derive(Clone, Copy)]
pub(crate) struct UserOp {
    function: Function,
    commutes: bool,
}

#[derive(Clone, Copy)]
enum Function {
    Small(unsafe extern "C-unwind" fn(Out<Void>, Out<Void>, Out<Int>, Out<Datatype>)),
    Large(unsafe extern "C-unwind" fn(Out<Void>, Out<Void>, Out<Count>, Out<Datatype>)),
}

handle!(Op: UserOp, OP_NULL, ERR_OP, |_| None);

#[derive(Clone)]
pub(crate) enum Reducer {
    Predefined(farside::Op, ScalarKind),
    /// The last field keeps the function's failure for the call that completes a non-blocking
    /// collective.
    User(UserOp, Datatype, Arc<Type>, Arc<Mutex<Option<MpiError>>>),
}

/// [`Reducer::Predefined`] as a type of its own. It has no destructor, so it stays in registers.
#[derive(Clone, Copy)]
pub(crate) struct PredefinedReducer(farside::Op, ScalarKind);

/// Indexed by the handle's offset from `MPI_OP_NULL`.
static PREDEFINED_OPS: [Option<farside::Op>; 32] = {
    use farside::Op::*;
    let pairs = [
        (SUM, Sum),
        (PROD, Product),
        (MIN, Min),
        (MAX, Max),
        (LAND, LogicalAnd),
        (LOR, LogicalOr),
        (LXOR, LogicalXor),
        (BAND, BitAnd),
        (BOR, BitOr),
        (BXOR, BitXor),
        (MINLOC, MinLoc),
        (MAXLOC, MaxLoc),
        (REPLACE, Replace),
        (NO_OP, NoOp),
    ];
    let (mut ops, mut index) = ([None; 32], 0);
    while index < pairs.len() {
        ops[pairs[index].0.0 - OP_NULL.0] = Some(pairs[index].1);
        index += 1;
    }
    ops
};

impl Op {
    /// `None` unless the operation is predefined.
    #[inline]
    pub(crate) fn get_predefined_op(self) -> Option<farside::Op> {
        *PREDEFINED_OPS.get(self.0.wrapping_sub(OP_NULL.0))?
    }

    /// Checks that the predefined operation supports `kind`. A type without a kind supports only
    /// `MPI_REPLACE` and `MPI_NO_OP`, on bytes.
    #[inline]
    pub(crate) fn resolve(self, kind: Option<ScalarKind>) -> Result<(farside::Op, ScalarKind)> {
        let op = self
            .get_predefined_op()
            .ok_or_else(|| mpi_error(ERR_OP, "the call needs a predefined operation"))?;
        let kind = kind.or(matches!(self, REPLACE | NO_OP).then_some(ScalarKind::U8)).ok_or_else(
            || mpi_error(ERR_OP, "the datatype supports only MPI_REPLACE and MPI_NO_OP"),
        )?;
        op.check(kind).map(|()| (op, kind)).map_err(|cause| mpi_error(ERR_OP, cause))
    }
}

impl PredefinedReducer {
    /// [`Reducer::new`] for a predefined operation on a scalar type. It constructs no error.
    #[inline]
    pub(crate) fn try_new(op: Op, datatype: Datatype) -> Option<Self> {
        let (predefined_op, kind) = (op.get_predefined_op()?, datatype.get_scalar()?.0);
        (predefined_op.works_on(kind) && !matches!(op, REPLACE | NO_OP))
            .then_some(Self(predefined_op, kind))
    }
}

impl Reduction<u8> for PredefinedReducer {
    fn reduce(&mut self, input: &[u8], inout: &mut [u8]) {
        self.0.reduce_bytes(self.1, input, inout);
    }

    #[inline]
    fn unit(&self) -> usize {
        self.1.width()
    }

    #[inline]
    fn commutes(&self) -> bool {
        self.0.commutes_on(self.1)
    }

    #[inline]
    fn as_builtin(&self) -> Option<(farside::Op, ScalarKind)> {
        Some((self.0, self.1))
    }
}

impl Reducer {
    pub(crate) fn new(op: Op, datatype: Datatype) -> Result<Self> {
        let element_type = datatype.get_committed()?;
        match op {
            REPLACE | NO_OP => {
                Err(mpi_error(ERR_OP, "MPI_REPLACE and MPI_NO_OP are valid only in RMA calls"))
            }
            _ if is_pointer(op.0) => {
                Ok(Self::User(*op.get()?, datatype, datatype.clone_arc()?, Arc::default()))
            }
            _ => op
                .resolve(element_type.get_reduction_view()?.0)
                .map(|(op, kind)| Self::Predefined(op, kind)),
        }
    }

    /// Converts the error of a non-blocking collective: if the program's function failed, that is
    /// the cause.
    #[inline]
    pub(crate) fn create_error_converter(&self) -> impl FnOnce(MpiError) -> MpiError + use<> {
        let failure = match self {
            Self::Predefined(..) => None,
            Self::User(.., failure) => Some(Arc::clone(failure)),
        };
        move |error| failure.and_then(|failure| lock(&failure).take()).unwrap_or(error)
    }

    /// The bytes that the reduction works on, for `count` elements starting at element `first`.
    pub(crate) fn locate(
        &self,
        address: usize,
        (first, count): (usize, usize),
        datatype: Datatype,
    ) -> Result<Segments> {
        let element_type = datatype.get()?;
        let address =
            address.wrapping_add_signed((first as isize).wrapping_mul(element_type.extent));
        match self {
            Self::Predefined(..) => element_type.get_reduction_view()?.1.locate(address, count),
            Self::User(..) => element_type.locate(address, count),
        }
    }
}

impl UserOp {
    /// Calls the user function on elements in the datatype's own layout.
    fn call(self, [input, inout]: [usize; 2], count: usize, mut datatype: Datatype) -> Result<()> {
        let (input, inout, datatype) =
            (Out::from_address(input), Out::from_address(inout), Out::from_mut(&mut datatype));
        // SAFETY: both buffers hold `count` elements of `datatype`, as the function expects.
        run_callback(|| unsafe {
            match self.function {
                Function::Small(function) => {
                    function(input, inout, Out::from_mut(&mut (count as Int)), datatype)
                }
                Function::Large(function) => {
                    function(input, inout, Out::from_mut(&mut (count as Count)), datatype)
                }
            }
        })
    }

    fn reduce(self, datatype: Datatype, element_type: &Type, packed: [Span; 2]) -> Result<()> {
        const ALIGNMENT: usize = 16;
        let count = packed[0].len() / element_type.size;
        let origins = packed.map(|span| {
            span.start().expose_provenance().wrapping_add_signed(-element_type.true_lower)
        });
        // Even one element must have no padding, which the function may copy.
        if element_type.is_dense(count.max(2))
            && origins.iter().all(|origin| {
                origin
                    .is_multiple_of(1 << element_type.size.trailing_zeros().min(ALIGNMENT.ilog2()))
            })
        {
            return self.call(origins, count, datatype);
        }
        // Cover the whole extent too, since the function may copy whole structs.
        let repeated = element_type.repeat(count)?;
        let lower = repeated.lower.min(repeated.true_lower);
        let len = (repeated.lower + repeated.extent)
            .max(repeated.true_lower + repeated.layout.extent() as isize)
            - lower;
        let buffers = [
            Packed::allocate(len as usize + ALIGNMENT)?,
            Packed::allocate(len as usize + ALIGNMENT)?,
        ];
        let origins = buffers.each_ref().map(|buffer| {
            buffer
                .span()
                .start()
                .expose_provenance()
                .wrapping_add_signed(-lower)
                .wrapping_add(ALIGNMENT - 1)
                & !(ALIGNMENT - 1)
        });
        (0..2).try_for_each(|index| {
            repeated
                .locate(origins[index], 1)
                .map(|unpacked| copy_segments(&packed[index].into(), &unpacked))
        })?;
        self.call(origins, count, datatype)?;
        repeated.locate(origins[1], 1).map(|unpacked| copy_segments(&unpacked, &packed[1].into()))
    }
}

impl Reduction<u8> for Reducer {
    fn reduce(&mut self, input: &[u8], inout: &mut [u8]) {
        assert_eq!(input.len(), inout.len());
        match self {
            Self::Predefined(op, kind) => op.reduce_bytes(*kind, input, inout),
            Self::User(user_op, datatype, element_type, failure) => {
                let max_chunk_len = element_type.size.saturating_mul(Int::MAX as usize).max(1);
                for (input, inout) in
                    input.chunks(max_chunk_len).zip(inout.chunks_mut(max_chunk_len))
                {
                    let spans = [Span::of(input), Span::of_mut(inout)];
                    if let Err(error) = user_op.reduce(*datatype, element_type, spans) {
                        lock(failure).get_or_insert_with(|| error.clone());
                        // A reduction can fail only by unwinding. `call_with_handler` recovers it.
                        std::panic::resume_unwind(Box::new(error));
                    }
                }
            }
        }
    }

    #[inline]
    fn unit(&self) -> usize {
        match self {
            Self::Predefined(_, kind) => kind.width(),
            Self::User(_, _, element_type, _) => element_type.size,
        }
    }

    #[inline]
    fn commutes(&self) -> bool {
        match self {
            Self::Predefined(op, kind) => op.commutes_on(*kind),
            Self::User(user_op, ..) => user_op.commutes,
        }
    }

    #[inline]
    fn as_builtin(&self) -> Option<(farside::Op, ScalarKind)> {
        match *self {
            Self::Predefined(op, kind) => Some((op, kind)),
            Self::User(..) => None,
        }
    }

    /// A C function may rely on its thread's variables, stack size and floating-point mode.
    fn needs_program_thread(&self) -> bool {
        matches!(self, Self::User(..))
    }
}

fn create_op(function: Option<Function>, commutes: Int) -> Result<Op> {
    Ok(Op::new(UserOp {
        function: function
            .ok_or_else(|| mpi_error(ERR_ARG, "the user function is a null pointer"))?,
        commutes: commutes != 0,
    }))
}

calls! {
    fn Op_create(function: User_function, commutes: Int, op: Out<Op>) [] { op.write(create_op(function.map(Function::Small), commutes)?)? }
    fn Op_create_c(function: User_function_c, commutes: Int, op: Out<Op>) [] { op.write(create_op(function.map(Function::Large), commutes)?)? }
    fn Op_free(op: Out<Op>) [] { Op::free(op)? }
    fn Op_commutative(op: Op, flag: Out<Int>) [] {
        flag.write_flag(if op.get_predefined_op().is_some() { op != REPLACE && op != NO_OP } else { op.get()?.commutes })?
    }
    large fn Reduce_local(input: In<Void>, inout: Out<Void>, count: N, datatype: Datatype, op: Op) [] {
        if let Some(mut reducer) = PredefinedReducer::try_new(op, datatype)
            && let Some(input) = datatype.try_locate(input.address(), count)
            && let Some(inout) = datatype.try_locate(inout.address(), count)
        {
            // SAFETY: the standard requires both buffers to be valid and disjoint, and neither is null.
            unsafe { reducer.reduce(input.bytes(), std::slice::from_raw_parts_mut(inout.start(), inout.len())) };
            return Ok(());
        }
        let (mut reducer, all) = (Reducer::new(op, datatype)?, (0, count.to_usize(ERR_COUNT)?));
        let (input, inout) = (Packed::for_reading(&reducer.locate(input.address(), all, datatype)?)?, reducer.locate(inout.address(), all, datatype)?);
        let mut inout = Packed::for_writing(&inout, Some(&inout))?;
        reducer.reduce(input.elements(), inout.elements_mut());
        inout.finish()?
    }
}
