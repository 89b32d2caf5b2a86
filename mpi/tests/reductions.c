/* Which thread runs a user operation, and the bits that built-in operations give. */
#include "check.h"
#include <fenv.h>
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <unistd.h>

enum { COUNT = 10000 };
static _Thread_local int is_main_thread;

static void add_on_main_thread(void *input, void *inout, int *count, MPI_Datatype *type) {
    CHECK(is_main_thread && *type == MPI_INT);
    for (int i = 0; i < *count; i++) ((int *)inout)[i] += ((int *)input)[i];
}

/* Rank 0 waits in another call for a signal that rank 1 sends only once the reduction is complete. */
static void test_user_operation_advances_in_any_call(void) {
    enum { RECEIVE, PROBE, WINDOW, BARRIER, CALL_COUNT };
    static int values[COUNT];
    int *flag, one = 1;
    MPI_Request request;
    MPI_Win window;
    MPI_Op op;
    MPI_Op_create(add_on_main_thread, 1, &op);
    MPI_Win_allocate(sizeof *flag, 1, MPI_INFO_NULL, WORLD, &flag, &window);
    *flag = 0;
    MPI_Win_lock_all(0, window);
    MPI_Barrier(WORLD);
    for (int call = 0; call < CALL_COUNT; call++) {
        int is_signaled = 0;
        for (int i = 0; i < COUNT; i++) values[i] = i;
        /* Rank 1's data arrives while rank 0 is outside the library, or asleep in it. */
        if (rank == 1) usleep(20000);
        MPI_Iallreduce(MPI_IN_PLACE, values, COUNT, MPI_INT, op, WORLD, &request);
        if (rank == 0 && call % 2) usleep(40000);
        if (rank != 0) MPI_Wait(&request, MPI_STATUS_IGNORE);
        if (rank == 1 && call <= PROBE) MPI_Send(NULL, 0, MPI_INT, 0, 0, WORLD);
        if (rank == 1 && call == WINDOW) {
            MPI_Accumulate(&one, 1, MPI_INT, 0, 0, 1, MPI_INT, MPI_SUM, window);
            MPI_Win_flush(0, window);
        }
        while (rank == 0 && call == PROBE && !is_signaled) MPI_Iprobe(1, 0, WORLD, &is_signaled, MPI_STATUS_IGNORE);
        while (rank == 0 && call == WINDOW && !is_signaled) {
            MPI_Fetch_and_op(NULL, &is_signaled, MPI_INT, 0, 0, MPI_NO_OP, window);
            MPI_Win_flush(0, window);
        }
        if (rank == 0 && call <= PROBE) MPI_Recv(NULL, 0, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
        if (call == BARRIER) MPI_Barrier(WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        for (int i = 0; i < COUNT; i++) CHECK(values[i] == i * size);
    }
    MPI_Win_unlock_all(window);
    MPI_Win_free(&window);
    MPI_Op_free(&op);
}

/* Checks that both forms give all ranks the same bits, and returns those. */
static uint64_t reduce_to_bits(double value, MPI_Op op) {
    uint64_t bits[2], all[2 * size];
    MPI_Request request;
    MPI_Iallreduce(&value, &bits[0], 1, MPI_DOUBLE, op, WORLD, &request);
    MPI_Allreduce(&value, &bits[1], 1, MPI_DOUBLE, op, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Allgather(bits, 2, MPI_UINT64_T, all, 2, MPI_UINT64_T, WORLD);
    for (int i = 0; i < 2 * size; i++) CHECK(all[i] == bits[0]);
    return bits[0];
}

static void test_builtin_operations_ignore_the_mode(void) {
    const uint64_t one = 0x3ff0000000000000, nan_bits = 0x7ff8000000000001 + rank;
    int mode = (int[]){FE_TOWARDZERO, FE_UPWARD, FE_DOWNWARD}[rank % 3];
    double nan_value;
    memcpy(&nan_value, &nan_bits, sizeof nan_value);
    fesetround(mode);
#ifdef __x86_64__
    /* Flush to zero, and denormals are zero. */
    if (rank == 1) __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#endif
    CHECK(reduce_to_bits(rank ? 1e-30 : 1, MPI_SUM) == one);
    CHECK(reduce_to_bits(DBL_TRUE_MIN, MPI_SUM) == (uint64_t)size);
    CHECK(reduce_to_bits(rank ? 0 : DBL_TRUE_MIN, MPI_MAX) == 1);
    CHECK(reduce_to_bits(rank % 2 ? -0.0 : 0.0, MPI_MIN) << 1 == 0);
    CHECK(reduce_to_bits(rank ? nan_value : 1, MPI_MAX) == one);
    CHECK(reduce_to_bits(nan_value, MPI_PROD) >> 32 == nan_bits >> 32);
    CHECK(fegetround() == mode);
#ifdef __x86_64__
    CHECK((__builtin_ia32_stmxcsr() & 0x8040) == (rank == 1 ? 0x8040u : 0));
#endif
}

static void test(void) {
    is_main_thread = 1;
    test_user_operation_advances_in_any_call();
    test_builtin_operations_ignore_the_mode();
}
