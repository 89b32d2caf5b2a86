/* The order of overlapping accesses, the limit on pending ones, and datatypes that span regions. */
#include "check.h"
#include <unistd.h>

/* The first accesses of a window are frames, and later ones use a mapping or a lease. */
static void test_overlapping_accesses_are_ordered(void) {
    enum { STEP_COUNT = 3000 };
    long *base, values[STEP_COUNT], results[STEP_COUNT];
    MPI_Win win;
    MPI_Win_allocate(sizeof *base, sizeof *base, MPI_INFO_NULL, WORLD, &base, &win);
    MPI_Win_lock_all(0, win);
    for (int step = 0; step < STEP_COUNT; step++) {
        values[step] = step + 1;
        MPI_Put(&values[step], 1, MPI_LONG, next, 0, 1, MPI_LONG, win);
        MPI_Get(&results[step], 1, MPI_LONG, next, 0, 1, MPI_LONG, win);
    }
    MPI_Win_unlock_all(win);
    CHECK(!memcmp(results, values, sizeof values));
    MPI_Win_free(&win);
}

/* Rank 1 delays the gets with its lock. They exceed the limit, so the first completes before the last is issued. */
static void test_pending_gets_are_bounded(void) {
    enum { GET_COUNT = 4000, GET_LEN = 4000, LOCK_MICROSECONDS = 100000 };
    static char exposed[GET_LEN], results[GET_COUNT][GET_LEN];
    MPI_Win win;
    memset(exposed, 7, sizeof exposed);
    MPI_Win_create(exposed, sizeof exposed, 1, MPI_INFO_NULL, WORLD, &win);
    if (rank == 1) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, win);
    MPI_Barrier(WORLD);
    if (rank == 1) {
        usleep(LOCK_MICROSECONDS);
        MPI_Win_unlock(1, win);
    } else if (rank == 0) {
        MPI_Win_lock_all(0, win);
        for (int index = 0; index < GET_COUNT; index++)
            MPI_Get(results[index], GET_LEN, MPI_CHAR, 1, 0, GET_LEN, MPI_CHAR, win);
        CHECK(results[0][0] == 7);
        MPI_Win_unlock_all(win);
        for (int index = 0; index < GET_COUNT; index++) CHECK(!memcmp(results[index], exposed, GET_LEN));
    }
    MPI_Win_free(&win);
}

/* The blocks are on the stack, in static storage and in library memory, so the gaps are not even mapped. */
static void test_datatype_spans_separate_regions(void) {
    enum { BLOCK_COUNT = 3 };
    static int static_block;
    int stack_block = 0, *blocks[BLOCK_COUNT] = {&stack_block, &static_block};
    int values[BLOCK_COUNT] = {10, 20, 30}, results[BLOCK_COUNT];
    MPI_Aint local_addresses[BLOCK_COUNT], remote_addresses[BLOCK_COUNT];
    MPI_Datatype all_blocks;
    MPI_Win win;
    MPI_Alloc_mem(sizeof(int), MPI_INFO_NULL, &blocks[2]);
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &win);
    for (int index = 0; index < BLOCK_COUNT; index++) {
        MPI_Win_attach(win, blocks[index], sizeof(int));
        MPI_Get_address(blocks[index], &local_addresses[index]);
    }
    MPI_Sendrecv(local_addresses, BLOCK_COUNT, MPI_AINT, previous, 0, remote_addresses, BLOCK_COUNT, MPI_AINT, next, 0,
                 WORLD, MPI_STATUS_IGNORE);
    MPI_Type_create_hindexed_block(BLOCK_COUNT, 1, remote_addresses, MPI_INT, &all_blocks);
    MPI_Type_commit(&all_blocks);
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, win);
    MPI_Put(values, BLOCK_COUNT, MPI_INT, next, 0, 1, all_blocks, win);
    MPI_Win_flush(next, win);
    MPI_Accumulate(values, BLOCK_COUNT, MPI_INT, next, 0, 1, all_blocks, MPI_SUM, win);
    MPI_Win_flush(next, win);
    MPI_Get(results, BLOCK_COUNT, MPI_INT, next, 0, 1, all_blocks, win);
    MPI_Win_unlock(next, win);
    MPI_Win_free(&win);
    for (int index = 0; index < BLOCK_COUNT; index++)
        CHECK(results[index] == 2 * values[index] && *blocks[index] == 2 * values[index]);
    MPI_Type_free(&all_blocks);
    MPI_Free_mem(blocks[2]);
}

static void test(void) {
    test_overlapping_accesses_are_ordered();
    test_pending_gets_are_bounded();
    test_datatype_spans_separate_regions();
}
