#include "check.h"
#include <complex.h>
#include <stddef.h>

struct memory {
    long counter, cells[8];
    long double real;
    float complex number;
    struct pair { short value; int index; } minimum;
};
#define DISPLACEMENT(field) (base + offsetof(struct memory, field))

/* Every rank's memory starts at displacement `bases[rank]`. */
static void check_window(MPI_Win win, struct memory *local, const MPI_Aint *bases) {
    MPI_Aint base = bases[next];
    MPI_Datatype strided;
    MPI_Group all, origin, target;
    MPI_Request request;
    long values[4] = {rank, 1, 2, 3}, one = 1, fetched;
    *local = (struct memory){.minimum = {100, -1}};
    MPI_Type_vector(4, 1, 2, MPI_LONG, &strided);
    MPI_Type_commit(&strided);
    MPI_Win_fence(0, win);
    MPI_Put(values, 4, MPI_LONG, next, DISPLACEMENT(cells), 1, strided, win);
    MPI_Type_free(&strided);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    CHECK(local->cells[0] == previous && local->cells[1] == 0 && local->cells[6] == 3);

    MPI_Win_get_group(win, &all);
    MPI_Group_incl(all, 1, &previous, &origin);
    MPI_Group_incl(all, 1, &next, &target);
    MPI_Win_post(origin, 0, win);
    MPI_Win_start(target, 0, win);
    MPI_Get(&fetched, 1, MPI_LONG, next, DISPLACEMENT(cells), 1, MPI_LONG, win);
    MPI_Win_complete(win);
    MPI_Win_wait(win);
    CHECK(fetched == rank);

    base = bases[0];
    MPI_Win_lock_all(0, win);
    MPI_Fetch_and_op(&one, &fetched, MPI_LONG, 0, DISPLACEMENT(counter), MPI_SUM, win);
    MPI_Accumulate(&(long double){0.5}, 1, MPI_LONG_DOUBLE, 0, DISPLACEMENT(real), 1, MPI_LONG_DOUBLE, MPI_SUM, win);
    MPI_Accumulate(&(float complex){1 + I}, 1, MPI_C_FLOAT_COMPLEX, 0, DISPLACEMENT(number), 1, MPI_C_FLOAT_COMPLEX, MPI_SUM, win);
    MPI_Accumulate(&(struct pair){-rank, rank}, 1, MPI_SHORT_INT, 0, DISPLACEMENT(minimum), 1, MPI_SHORT_INT, MPI_MINLOC, win);
    MPI_Win_unlock_all(win);
    MPI_Barrier(WORLD);

    struct memory remote;
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
    MPI_Rget(&remote, sizeof remote, MPI_BYTE, 0, base, sizeof remote, MPI_BYTE, win, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(fetched < size && remote.counter == size && remote.real == size * 0.5 && remote.number == size + size * I);
    CHECK(remote.minimum.value == 1 - size && remote.minimum.index == size - 1);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    CHECK(MPI_Put(&one, 1, MPI_LONG, 1, bases[1], 1, MPI_LONG, win) == MPI_ERR_RMA_SYNC);
    MPI_Win_unlock(0, win);
    MPI_Win_free(&win);
}

static void test_empty_datatype_and_window(void) {
    MPI_Datatype empty_type;
    MPI_Comm node;
    MPI_Aint len;
    MPI_Win win;
    void *base;
    int unit;
    MPI_Type_contiguous(0, MPI_INT, &empty_type);
    MPI_Type_commit(&empty_type);
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Win_allocate_shared(0, 1, MPI_INFO_NULL, node, &base, &win);
    MPI_Win_shared_query(win, 0, &len, &unit, &base);
    CHECK(len == 0 && !base);
    MPI_Win_fence(0, win);
    CHECK(!MPI_Accumulate(NULL, 1, empty_type, 0, 0, 0, MPI_DOUBLE, MPI_SUM, win));
    MPI_Win_fence(0, win);
    MPI_Win_free(&win);
}

static void test_access_spans_adjacent_regions(void) {
    long cells[4] = {0}, values[4] = {1, 2, 3, rank};
    MPI_Aint bases[size], address;
    MPI_Win win;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &win);
    for (int i = 0; i < 4; i++) MPI_Win_attach(win, &cells[i], sizeof *cells);
    MPI_Get_address(cells, &address);
    MPI_Allgather(&address, 1, MPI_AINT, bases, 1, MPI_AINT, WORLD);
    MPI_Win_fence(0, win);
    MPI_Put(values, 4, MPI_LONG, next, bases[next], 4, MPI_LONG, win);
    MPI_Win_fence(0, win);
    MPI_Accumulate(&values[1], 1, MPI_LONG, next, bases[next], 1, MPI_LONG, MPI_SUM, win);
    MPI_Win_fence(0, win);
    CHECK(cells[0] == 3 && cells[2] == 3 && cells[3] == previous);
    for (int i = 0; i < 4; i++) MPI_Win_detach(win, &cells[i]);
    /* The most recent region at an address is detached first; otherwise these would overlap. */
    MPI_Win_attach(win, cells, 0);
    for (int i = 0; i < 2; i++) MPI_Win_attach(win, cells, sizeof *cells), MPI_Win_detach(win, cells);
    MPI_Win_detach(win, cells);
    MPI_Win_free(&win);
}

/* Rank 1 holds its own lock until rank 0 has issued all operations, so none of them may wait for a reply. */
static void test_atomics_and_flush_local_do_not_block(void) {
    enum { FETCH_COUNT = 100 };
    static long cells[512], data[512];
    long old_values[FETCH_COUNT], one = 1, swapped = -1;
    short mismatch = 7, narrow[2] = {-1, -1};
    MPI_Win win;
    MPI_Win_create(cells, sizeof cells, sizeof *cells, MPI_INFO_NULL, WORLD, &win);
    if (rank == 1) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, win);
    MPI_Barrier(WORLD);
    if (rank == 0) {
        MPI_Win_lock_all(0, win);
        data[1] = 5;
        MPI_Put(data + 1, 500, MPI_LONG, 1, 2, 500, MPI_LONG, win);
        MPI_Accumulate(data, 2, MPI_LONG, 1, 510, 2, MPI_LONG, MPI_SUM, win);
        MPI_Win_flush_local(1, win);
        data[1] = 6;
        for (int i = 0; i < FETCH_COUNT; i++) MPI_Fetch_and_op(&one, &old_values[i], MPI_LONG, 1, 0, MPI_SUM, win);
        MPI_Compare_and_swap(&one, &(long){FETCH_COUNT}, &swapped, MPI_LONG, 1, 0, win);
        MPI_Compare_and_swap(&mismatch, &mismatch, narrow, MPI_SHORT, 1, 1, win);
        MPI_Win_flush_local(0, win);
        MPI_Send(NULL, 0, MPI_BYTE, 1, 0, WORLD);
        MPI_Win_flush_local(1, win);
        for (int i = 0; i < FETCH_COUNT; i++) CHECK(old_values[i] == i);
        CHECK(swapped == FETCH_COUNT && narrow[0] == 0 && narrow[1] == -1);
        MPI_Win_unlock_all(win);
    } else if (rank == 1) {
        MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Win_unlock(1, win);
    }
    MPI_Win_free(&win);
    CHECK(rank != 1 || (cells[0] == 1 && cells[1] == 0 && cells[2] == 5 && cells[511] == 5));
}

static void test_noncontiguous_parts_are_aligned(void) {
    MPI_Comm node;
    MPI_Info info;
    MPI_Aint len;
    MPI_Win win;
    void *base;
    int unit;
    MPI_Info_create(&info);
    MPI_Info_set(info, "alloc_shared_noncontig", "true");
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Win_allocate_shared(4, 1, info, node, &base, &win);
    CHECK((size_t)base % 64 == 0);
    MPI_Win_shared_query(win, 0, &len, &unit, &base);
    CHECK(len == 4);
    MPI_Win_free(&win);
}

static void test_assertions(MPI_Comm comm) {
    long cell = 0, fetched;
    int comm_rank, comm_size;
    MPI_Group all, origin, target;
    MPI_Win win;
    MPI_Comm_rank(comm, &comm_rank);
    MPI_Comm_size(comm, &comm_size);
    int right = (comm_rank + 1) % comm_size, left = (comm_rank + comm_size - 1) % comm_size;
    MPI_Win_create(&cell, sizeof cell, sizeof cell, MPI_INFO_NULL, comm, &win);
    MPI_Win_get_group(win, &all);
    MPI_Group_incl(all, 1, &left, &origin);
    MPI_Group_incl(all, 1, &right, &target);
    for (long round = 1; round <= 20; round++) {
        MPI_Win_fence(MPI_MODE_NOPRECEDE | MPI_MODE_NOSUCCEED, win);
        for (long value = 1; value <= 3; value++) {
            MPI_Win_fence(MPI_MODE_NOPRECEDE, win);
            MPI_Put(&value, 1, MPI_LONG, right, 0, 1, MPI_LONG, win);
            MPI_Win_fence(MPI_MODE_NOSTORE | MPI_MODE_NOPUT | MPI_MODE_NOSUCCEED, win);
            CHECK(cell == value);
        }
        MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
        CHECK(MPI_Put(&round, 1, MPI_LONG, right, 0, 1, MPI_LONG, win) == MPI_ERR_RMA_SYNC);
        MPI_Win_set_errhandler(win, MPI_ERRORS_ARE_FATAL);

        int assertions = round % 2 ? MPI_MODE_NOCHECK : 0;
        MPI_Win_post(origin, assertions, win);
        if (assertions) MPI_Barrier(comm);
        MPI_Win_start(target, assertions, win);
        MPI_Put(&(long){-round}, 1, MPI_LONG, right, 0, 1, MPI_LONG, win);
        MPI_Win_complete(win);
        if (round % 3) MPI_Win_wait(win);
        for (int is_complete = round % 3; !is_complete;) MPI_Win_test(win, &is_complete);
        CHECK(cell == -round);
        MPI_Barrier(comm);

        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, right, assertions, win);
        MPI_Put(&round, 1, MPI_LONG, right, 0, 1, MPI_LONG, win);
        MPI_Win_unlock(right, win);
        MPI_Barrier(comm);
        MPI_Win_lock_all(assertions, win);
        MPI_Get(&fetched, 1, MPI_LONG, left, 0, 1, MPI_LONG, win);
        MPI_Win_unlock_all(win);
        CHECK(fetched == round);
        MPI_Barrier(comm);
    }
    MPI_Win_free(&win);
}

static void test(void) {
    MPI_Comm pair;
    MPI_Comm_split(WORLD, rank / 2, 0, &pair);
    test_assertions(pair);
    test_assertions(WORLD);
    test_atomics_and_flush_local_do_not_block();
    test_noncontiguous_parts_are_aligned();
    test_access_spans_adjacent_regions();
    test_empty_datatype_and_window();
    struct memory on_stack, *allocated;
    MPI_Aint bases[size], address;
    MPI_Win win;
    memset(bases, 0, sizeof bases);
    MPI_Win_create(&on_stack, sizeof on_stack, 1, MPI_INFO_NULL, WORLD, &win);
    check_window(win, &on_stack, bases);
    MPI_Win_allocate(sizeof on_stack, 1, MPI_INFO_NULL, WORLD, &allocated, &win);
    check_window(win, allocated, bases);

    MPI_Alloc_mem(sizeof on_stack, MPI_INFO_NULL, &allocated);
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &win);
    MPI_Win_attach(win, allocated, sizeof on_stack);
    MPI_Get_address(allocated, &address);
    MPI_Allgather(&address, 1, MPI_AINT, bases, 1, MPI_AINT, WORLD);
    check_window(win, allocated, bases);
    MPI_Free_mem(allocated);
}
