//! Runs arithmetic in IEEE 754's default mode, whatever the thread has set with `fesetround` or
//! `-ffast-math`. Ranks that compute the same reduction then get the same bits on any thread.

/// Exception masks and flags are left unchanged. `compute` must not unwind.
#[inline(always)]
pub(super) fn run_in_default_mode(compute: impl FnOnce()) {
    match register::read() & register::MODE_BITS {
        0 => compute(),
        mode => run_with_mode_cleared(mode, compute),
    }
}

#[cold]
#[inline(never)]
fn run_with_mode_cleared(mode: register::Bits, compute: impl FnOnce()) {
    // SAFETY: only mode bits change. The first write selects the mode that Rust assumes, and the
    // second restores the one that this function was called in. `compute` works on memory, which
    // both writes clobber, so its arithmetic stays between them.
    unsafe {
        register::write(register::read() & !mode);
        compute();
        register::write(register::read() | mode);
    }
}

#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub(super) type Bits = u32;

    /// In MXCSR: flush to zero (15), rounding control (13 and 14), and denormals are zero (6).
    pub(super) const MODE_BITS: Bits = 0b111 << 13 | 1 << 6;

    #[inline(always)]
    pub(super) fn read() -> Bits {
        let mut bits = 0;
        // SAFETY: `stmxcsr` stores four bytes to `bits`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack, preserves_flags)) };
        bits
    }

    /// # Safety
    /// `bits` must differ from the register only in `MODE_BITS`.
    pub(super) unsafe fn write(bits: Bits) {
        // SAFETY: `ldmxcsr` loads four bytes from `bits`, in which no reserved bit is set.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const bits, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub(super) type Bits = u64;

    /// In FPCR: default NaN (25), flush to zero (24), rounding mode (22 and 23), alternate handling
    /// (1), and flush inputs to zero (0).
    pub(super) const MODE_BITS: Bits = 0b1111 << 22 | 0b11;

    #[inline(always)]
    pub(super) fn read() -> Bits {
        let bits;
        // SAFETY: `mrs` only reads a register.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nomem, nostack, preserves_flags)) };
        bits
    }

    /// # Safety
    /// `bits` must differ from the register only in `MODE_BITS`.
    pub(super) unsafe fn write(bits: Bits) {
        // SAFETY: no reserved bit changes.
        unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
    }
}

/// Other architectures have only the portable rounding mode. `FE_TONEAREST` is zero on Linux.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub(super) type Bits = std::ffi::c_int;

    pub(super) const MODE_BITS: Bits = !0;

    unsafe extern "C" {
        #[link_name = "fegetround"]
        pub(super) safe fn read() -> Bits;
        fn fesetround(mode: Bits) -> Bits;
    }

    /// # Safety
    /// `bits` must be a rounding mode.
    pub(super) unsafe fn write(bits: Bits) {
        // SAFETY: `bits` is zero, or came from `fegetround`.
        unsafe { fesetround(bits) };
    }
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests {
    use std::hint::black_box;

    use super::register;
    use crate::{Op, Reduction};

    #[test]
    fn a_reduction_ignores_and_restores_the_mode() {
        let (input, mut inout) = black_box(([1.0, 5e-324], [1.5e-16, 5e-324]));
        // SAFETY: only mode bits change, and this function does no arithmetic until they are
        // restored.
        let mode = unsafe {
            let default = register::read();
            register::write(default | register::MODE_BITS);
            Op::Sum.reduce(black_box(&input), black_box(&mut inout));
            let mode = register::read() & register::MODE_BITS;
            register::write(default);
            mode
        };
        assert_eq!((inout, mode), ([1.0 + f64::EPSILON, 1e-323], register::MODE_BITS));
    }

    #[test]
    fn the_payload_of_two_nans_is_independent_of_the_loop_length() {
        let [first, second] = [1, 2].map(|payload| f64::from_bits(f64::NAN.to_bits() | payload));
        for (mut op, len) in [Op::Sum, Op::Product].into_iter().flat_map(|op| [(op, 1), (op, 67)]) {
            let mut inout = vec![second; len];
            op.reduce(&vec![first; len], &mut inout);
            assert!(inout.iter().all(|value| value.to_bits() == second.to_bits()));
        }
    }
}
