//! Handles. A predefined handle is a small integer; any other is a pointer to its object.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Weak};

use super::*;

const FIRST_POINTER: usize = 4096;

macro_rules! handles {
    ($($name:ident $tag:literal),*) => {
        $(
            #[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
            #[repr(transparent)]
            #[allow(non_camel_case_types, reason = "the standard fixes the name")]
            pub(crate) struct $name(pub(crate) usize);
        )*

        /// The name of each handle type, and the C struct that it points to.
        #[cfg(test)]
        pub(crate) const HANDLES: &[(&str, &str)] = &[$((stringify!($name), $tag)),*];
    };
}

handles! {
    Comm "MPI_ABI_Comm", Datatype "MPI_ABI_Datatype", Errhandler "MPI_ABI_Errhandler", File "MPI_ABI_File",
    Group "MPI_ABI_Group", Info "MPI_ABI_Info", Message "MPI_ABI_Message", Op "MPI_ABI_Op",
    Request "MPI_ABI_Request", Session "MPI_ABI_Session", Win "MPI_ABI_Win",
    T_enum "MPI_T_enum_t", T_cvar_handle "MPI_T_cvar_handle_t", T_pvar_handle "MPI_T_pvar_handle_t",
    T_pvar_session "MPI_T_pvar_session_t", T_event_registration "MPI_T_event_registration_t",
    T_event_instance "MPI_T_event_instance_t"
}

#[expect(non_camel_case_types, reason = "the standard fixes the name")]
pub(crate) type T_cb_safety = Int;
#[expect(non_camel_case_types, reason = "the standard fixes the name")]
pub(crate) type T_source_order = Int;

pub(crate) fn is_pointer(handle: usize) -> bool {
    handle >= FIRST_POINTER
}

/// A handle of an object.
pub(crate) trait Handle: Copy {
    type Object: 'static;
    const NULL: Self;
    /// The error class for an invalid handle.
    const ERROR_CLASS: Int;

    fn bits(self) -> usize;

    fn from_bits(bits: usize) -> Self;

    fn get_predefined(self) -> Option<&'static Arc<Self::Object>>;

    /// The object of a pointer handle, or `None` if it is known to be destroyed.
    fn dereference<'call>(self) -> Option<&'call Self::Object>;

    /// The object, valid during the MPI call that received the handle.
    #[inline(always)]
    fn get<'call>(self) -> Result<&'call Self::Object> {
        self.try_get()
            .ok_or_else(|| invalid_handle_error(Self::ERROR_CLASS, self.bits(), Self::NULL.bits()))
    }

    /// [`get`](Self::get) for fast paths, which must not construct an error.
    #[inline(always)]
    fn try_get<'call>(self) -> Option<&'call Self::Object> {
        if is_pointer(self.bits()) {
            return self.dereference();
        }
        self.get_predefined().map(|object| &**object)
    }
}

/// A handle whose object is in an `Arc`. The registry counts the application's references.
pub(crate) trait RefCounted: Handle {
    fn new(object: impl Into<Arc<Self::Object>>) -> Self {
        Self::from_bits(registry::add_reference(object.into()))
    }

    /// The implementation of [`Handle::dereference`].
    #[inline]
    fn dereference_counted<'call>(self) -> Option<&'call Self::Object> {
        let object = std::ptr::with_exposed_provenance(self.bits());
        // SAFETY: `new` created the pointer. The application holds its allocation, or the
        // quarantine does if it was freed recently; the standard forbids using an older handle.
        unsafe { (ManuallyDrop::new(Weak::from_raw(object)).strong_count() > 0).then(|| &*object) }
    }

    fn clone_arc(self) -> Result<Arc<Self::Object>> {
        let object: *const Self::Object = self.get()?;
        // SAFETY: the object is in an `Arc`.
        unsafe {
            Arc::increment_strong_count(object);
            Ok(Arc::from_raw(object))
        }
    }

    #[cold]
    fn create_free_error(self) -> crate::error::MpiError {
        match self.get_predefined() {
            Some(_) => mpi_error(Self::ERROR_CLASS, "a predefined object cannot be freed"),
            None => invalid_handle_error(Self::ERROR_CLASS, self.bits(), Self::NULL.bits()),
        }
    }

    /// Releases the application's reference, and sets `variable` to the null handle.
    fn free(variable: Out<Self>) -> Result<()> {
        Self::free_with(variable, |_| Ok(()))
    }

    /// [`free`](Self::free), with `clean_up` called while the handle can still be used. If that
    /// fails, the application keeps its reference.
    fn free_with(variable: Out<Self>, clean_up: impl FnOnce(Self) -> Result<()>) -> Result<()> {
        let handle = variable.read()?;
        let object = registry::take_reference::<Self::Object>(handle.bits())
            .ok_or_else(|| handle.create_free_error())?;
        match clean_up(handle) {
            Ok(()) => variable.write(Self::NULL),
            Err(error) => {
                registry::add_reference(object);
                Err(error)
            }
        }
    }
}

#[cold]
pub(crate) fn invalid_handle_error(
    class: Int,
    handle: usize,
    null: usize,
) -> crate::error::MpiError {
    match handle {
        _ if handle == null => mpi_error(class, "the handle is null"),
        _ if is_pointer(handle) => {
            mpi_error(class, format_args!("handle {handle:#x} has already been freed"))
        }
        _ => mpi_error(
            class,
            format_args!("handle {handle:#x} is invalid, or MPI is not initialized"),
        ),
    }
}

/// `handle!(Handle: Object, NULL, ERROR_CLASS, |handle| predefined)` declares a [`RefCounted`]
/// handle. Any other starts with `@uncounted`, and has its `dereference` method as a last argument.
macro_rules! handle {
    ($name:ident: $object:ty, $null:expr, $class:expr, |$handle:pat_param| $predefined:expr) => {
        handle!(@uncounted $name: $object, $null, $class, |$handle| $predefined,
            #[inline]
            fn dereference<'call>(self) -> Option<&'call $object> {
                self.dereference_counted()
            }
        );

        impl RefCounted for $name {}
    };
    (@uncounted $name:ident: $object:ty, $null:expr, $class:expr, |$handle:pat_param| $predefined:expr, $dereference:item) => {
        impl Handle for $name {
            type Object = $object;
            const NULL: Self = $null;
            const ERROR_CLASS: Int = $class;

            #[inline]
            fn bits(self) -> usize {
                self.0
            }

            fn from_bits(bits: usize) -> Self {
                Self(bits)
            }

            #[inline(always)]
            fn get_predefined(self) -> Option<&'static std::sync::Arc<$object>> {
                let $handle = self;
                $predefined
            }

            $dereference
        }
    };
}
pub(crate) use handle;
