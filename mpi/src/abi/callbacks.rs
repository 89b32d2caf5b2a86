//! The types of the application's callbacks. Some exist only for the header.

use super::*;

macro_rules! callbacks {
    ($($name:ident($($type:ty),* $(; $more:tt)?) -> $result:ty;)*) => {
        $(
            #[allow(non_camel_case_types, dead_code, reason = "the standard fixes these types")]
            pub(crate) type $name = Option<unsafe extern "C-unwind" fn($($type),* $(, $more)?) -> $result>;
        )*

        /// The name, parameter types and return type of each callback.
        #[cfg(test)]
        pub(crate) const CALLBACKS: &[(&str, &[&str], &str)] =
            &[$((stringify!($name), &[$(stringify!($type),)* $(stringify!($more))?], stringify!($result))),*];
    };
}

callbacks! {
    User_function(Out<Void>, Out<Void>, Out<Int>, Out<Datatype>) -> ();
    User_function_c(Out<Void>, Out<Void>, Out<Count>, Out<Datatype>) -> ();
    Grequest_query_function(Out<Void>, Out<Status>) -> Int;
    Grequest_free_function(Out<Void>) -> Int;
    Grequest_cancel_function(Out<Void>, Int) -> Int;
    Copy_function(Comm, Int, Out<Void>, Out<Void>, Out<Void>, Out<Int>) -> Int;
    Delete_function(Comm, Int, Out<Void>, Out<Void>) -> Int;
    Comm_copy_attr_function(Comm, Int, Out<Void>, Out<Void>, Out<Void>, Out<Int>) -> Int;
    Comm_delete_attr_function(Comm, Int, Out<Void>, Out<Void>) -> Int;
    Type_copy_attr_function(Datatype, Int, Out<Void>, Out<Void>, Out<Void>, Out<Int>) -> Int;
    Type_delete_attr_function(Datatype, Int, Out<Void>, Out<Void>) -> Int;
    Win_copy_attr_function(Win, Int, Out<Void>, Out<Void>, Out<Void>, Out<Int>) -> Int;
    Win_delete_attr_function(Win, Int, Out<Void>, Out<Void>) -> Int;
    Comm_errhandler_function(Out<Comm>, Out<Int>; ...) -> ();
    Win_errhandler_function(Out<Win>, Out<Int>; ...) -> ();
    File_errhandler_function(Out<File>, Out<Int>; ...) -> ();
    Session_errhandler_function(Out<Session>, Out<Int>; ...) -> ();
    Datarep_extent_function(Datatype, Out<Aint>, Out<Void>) -> Int;
    Datarep_conversion_function(Out<Void>, Datatype, Int, Out<Void>, Offset, Out<Void>) -> Int;
    Datarep_conversion_function_c(Out<Void>, Datatype, Count, Out<Void>, Offset, Out<Void>) -> Int;
    T_event_cb_function(T_event_instance, T_event_registration, T_cb_safety, Out<Void>) -> ();
    T_event_free_cb_function(T_event_registration, T_cb_safety, Out<Void>) -> ();
    T_event_dropped_cb_function(Count, T_event_registration, Int, T_cb_safety, Out<Void>) -> ();
}
