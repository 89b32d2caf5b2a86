// An exception from each kind of callback reaches the caller, and the library stays usable.
#include <exception>
#include <stdexcept>
#include <string>

#include "check.h"

static bool is_throwing = true;

static int throw_if_enabled(const char *source) {
    if (is_throwing) throw std::runtime_error(source);
    return MPI_SUCCESS;
}

static void throw_for_communicator(MPI_Comm *, int *, ...) { throw_if_enabled("communicator"); }
static void throw_for_window(MPI_Win *, int *, ...) { throw_if_enabled("window"); }

template <typename Call> static void expect_exception(const std::string &expected, Call call) {
    std::string caught;
    try {
        call();
    } catch (const std::runtime_error &error) {
        caught = error.what();
    }
    CHECK(caught == expected && std::uncaught_exceptions() == 0);
}

static void test_error_handlers() {
    MPI_Comm comm;
    MPI_Win window;
    MPI_Errhandler handler;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_create_errhandler(throw_for_communicator, &handler);
    MPI_Comm_set_errhandler(comm, handler);
    expect_exception("communicator", [&] { MPI_Send(&rank, 1, MPI_INT, size, 0, comm); });
    expect_exception("communicator", [&] { MPI_Comm_call_errhandler(comm, MPI_ERR_OTHER); });
    MPI_Win_create_dynamic(MPI_INFO_NULL, comm, &window);
    MPI_Win_create_errhandler(throw_for_window, &handler);
    MPI_Win_set_errhandler(window, handler);
    expect_exception("window", [&] { MPI_Win_unlock(next, window); });
    CHECK(!MPI_Win_free(&window) && !MPI_Comm_free(&comm));
}

static void test_attribute_callbacks() {
    MPI_Datatype type, copy;
    int key;
    MPI_Type_create_keyval([](MPI_Datatype, int, void *, void *, void *, int *) { return throw_if_enabled("copy"); },
                           [](MPI_Datatype, int, void *, void *) { return throw_if_enabled("delete"); }, &key, nullptr);
    MPI_Type_contiguous(2, MPI_INT, &type);
    MPI_Type_set_attr(type, key, nullptr);
    expect_exception("copy", [&] { MPI_Type_dup(type, &copy); });
    expect_exception("delete", [&] { MPI_Type_free(&type); });
    is_throwing = false;
    CHECK(!MPI_Type_free(&type) && type == MPI_DATATYPE_NULL);
    is_throwing = true;
}

static void test_generalized_request() {
    MPI_Request request;
    MPI_Grequest_start([](void *, MPI_Status *) { return throw_if_enabled("query"); }, [](void *) { return +MPI_SUCCESS; },
                       [](void *, int) { return throw_if_enabled("cancel"); }, nullptr, &request);
    expect_exception("cancel", [&] { MPI_Cancel(&request); });
    MPI_Grequest_complete(request);
    expect_exception("query", [&] { MPI_Waitall(1, &request, MPI_STATUSES_IGNORE); });
}

static void test_user_operation() {
    MPI_Op op;
    int value = 1;
    MPI_Op_create([](void *, void *, int *, MPI_Datatype *) { throw_if_enabled("operation"); }, 1, &op);
    expect_exception("operation", [&] { MPI_Reduce_local(&rank, &value, 1, MPI_INT, op); });
    // A rank that does not run the operation gets an error from the one that does.
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (bool is_blocking : {true, false}) {
        MPI_Request request;
        int throw_count = 0;
        if (!is_blocking) MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_INT, op, WORLD, &request);
        try {
            CHECK(is_blocking ? MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, op, WORLD) : MPI_Wait(&request, MPI_STATUS_IGNORE));
        } catch (const std::runtime_error &) {
            throw_count = 1;
        }
        CHECK(!MPI_Allreduce(MPI_IN_PLACE, &throw_count, 1, MPI_INT, MPI_SUM, WORLD) && throw_count > 0);
    }
}

// The operation runs inside other calls, but only the call that completes its request throws.
static void test_nonblocking_operation() {
    MPI_Op op;
    MPI_Request request;
    int value = 1, flag = 0, throw_count = 0;
    MPI_Op_create([](void *, void *, int *, MPI_Datatype *) { throw_if_enabled("operation"); }, 1, &op);
    MPI_Iallreduce(MPI_IN_PLACE, &value, 1, MPI_INT, op, WORLD, &request);
    for (int round = 0; round < 10; round++) CHECK(!MPI_Barrier(WORLD));
    CHECK(MPI_Send(&flag, 1, MPI_INT, size, 0, WORLD) == MPI_ERR_RANK);
    try {
        CHECK(MPI_Wait(&request, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    } catch (const std::runtime_error &) {
        throw_count = 1;
    }
    CHECK(!MPI_Allreduce(MPI_IN_PLACE, &throw_count, 1, MPI_INT, MPI_SUM, WORLD) && throw_count > 0);
}

static void test() {
    test_error_handlers();
    test_attribute_callbacks();
    test_generalized_request();
    test_user_operation();
    test_nonblocking_operation();
}
