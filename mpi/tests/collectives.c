#include "check.h"
#include <complex.h>

/* A non-commutative operation: concatenates the decimal digits of its operands. */
static void append_digits(void *first, void *second, int *count, MPI_Datatype *type) {
    CHECK(*type == MPI_LONG);
    for (long *a = first, *b = second, i = 0; i < *count; i++) {
        long shifted = a[i];
        for (long remaining = b[i]; remaining; remaining /= 10) shifted *= 10;
        b[i] += shifted;
    }
}

static long concatenate_ranks(int ranks) { return ranks ? concatenate_ranks(ranks - 1) * 10 + ranks : 0; }

static void test_reductions(void) {
    struct { double value; int index; } best = {rank / 2, rank};
    double complex sum = rank + I;
    long double precise = 1 + 0x1p-60L;
    long digit = rank + 1, all, prefix = -1;
    MPI_Request request;
    MPI_Op op;
    MPI_Allreduce(MPI_IN_PLACE, &best, 1, MPI_DOUBLE_INT, MPI_MAXLOC, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_C_DOUBLE_COMPLEX, MPI_SUM, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &precise, 1, MPI_LONG_DOUBLE, MPI_SUM, WORLD);
    CHECK(best.index == (size - 1) / 2 * 2 && sum == size * (size - 1) / 2 + size * I && precise == size * (1 + 0x1p-60L));
    MPI_Op_create(append_digits, 0, &op);
    MPI_Reduce(&digit, &all, 1, MPI_LONG, op, 1, WORLD);
    CHECK(rank != 1 || all == concatenate_ranks(size));
    MPI_Exscan(&digit, &prefix, 1, MPI_LONG, op, WORLD);
    MPI_Iscan(&digit, &all, 1, MPI_LONG, op, WORLD, &request);
    MPI_Op_free(&op);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(all == concatenate_ranks(rank + 1) && (rank == 0 || prefix == concatenate_ranks(rank)));
}

static void test_data_movement(void) {
    int out[size], in[size], ones[size], reversed[size], one = rank;
    MPI_Request request;
    for (int i = 0; i < size; i++) out[i] = rank * size + i, ones[i] = 1, reversed[i] = size - 1 - i;
    MPI_Ibcast(&one, 1, MPI_INT, 1, WORLD, &request);
    MPI_Alltoall(out, 1, MPI_INT, in, 1, MPI_INT, WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < size; i++) CHECK(one == 1 && in[i] == i * size + rank);
    MPI_Allgatherv(&rank, 1, MPI_INT, in, ones, reversed, MPI_INT, WORLD);
    for (int i = 0; i < size; i++) CHECK(in[i] == reversed[i]);
    MPI_Scatter(out, 1, MPI_INT, &one, 1, MPI_INT, 1, WORLD);
    MPI_Gather(&one, 1, MPI_INT, in, 1, MPI_INT, 0, WORLD);
    for (int i = 0; i < size; i++) CHECK(rank != 0 || in[i] == size + i);
    MPI_Reduce_scatter(out, &one, ones, MPI_INT, MPI_MAX, WORLD);
    CHECK(one == (size - 1) * size + rank);
}

/* Rank 1 uses a derived datatype, and so takes the general path while the others take the fast path. */
static void test_fast_and_general_paths_interoperate(void) {
    MPI_Datatype derived;
    MPI_Type_dup(MPI_INT, &derived);
    MPI_Datatype type = rank == 1 ? derived : MPI_INT;
    int out[size], in[size], one = rank + 1, sum = 0;
    for (int i = 0; i < size; i++) out[i] = rank + i;
    MPI_Allreduce(&one, &sum, 1, type, MPI_SUM, WORLD);
    CHECK(one == rank + 1 && sum == size * (size + 1) / 2);
    MPI_Reduce(&one, rank ? NULL : &sum, 1, type, MPI_MAX, 0, WORLD);
    CHECK(one == rank + 1 && (rank || sum == size));
    MPI_Exscan(&one, rank ? &sum : NULL, 1, type, MPI_SUM, WORLD);
    CHECK(one == rank + 1 && (!rank || sum == rank * (rank + 1) / 2));
    MPI_Reduce_scatter_block(out, &sum, 1, type, MPI_SUM, WORLD);
    CHECK(sum == size * (size - 1) / 2 + size * rank);
    MPI_Allgather(&one, 1, type, in, 1, type, WORLD);
    for (int i = 0; i < size; i++) CHECK(in[i] == i + 1), in[i] = -rank;
    MPI_Request request;
    MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, in, 1, type, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < size; i++) CHECK(in[i] == -i);
    MPI_Type_free(&derived);
}

/* Rank 1 takes the general path, and rank 0's block is empty. */
static void test_vector_collectives(void) {
    MPI_Datatype derived, types[size];
    MPI_Request request;
    MPI_Type_dup(MPI_INT, &derived);
    MPI_Datatype type = rank == 1 ? derived : MPI_INT;
    int total = size * (size - 1) / 2, counts[size], offsets[size], own_counts[size], own_offsets[size];
    int part[size], all[total], out[size * size], in[total], byte_offsets[2][size];
    for (int i = 0; i < size; i++) {
        counts[i] = i, offsets[i] = i * (i - 1) / 2, own_counts[i] = rank, own_offsets[i] = i * size, types[i] = type;
        byte_offsets[0][i] = own_offsets[i] * sizeof(int), byte_offsets[1][i] = offsets[i] * sizeof(int);
        part[i] = rank * (rank - 1) / 2 + i;
    }
    MPI_Allgatherv(part, rank, type, all, counts, offsets, type, WORLD);
    for (int i = 0; i < total; i++) CHECK(all[i] == i), all[i] = i < offsets[rank] + rank ? 2 * i : 0;
    MPI_Allgatherv(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, all, counts, offsets, type, WORLD);
    for (int i = 0; i < total; i++) CHECK(all[i] == 2 * i), all[i] = -1;
    MPI_Igatherv(part, rank, type, all, counts, offsets, type, 2, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < total; i++) CHECK(all[i] == (rank == 2 ? i : -1)), all[i] += 100;
    MPI_Scatterv(all, counts, offsets, type, part, rank, type, 2, WORLD);
    for (int i = 0; i < rank; i++) CHECK(part[i] == 100 + offsets[rank] + i);

    for (int i = 0; i < size * size; i++) out[i] = 100 * (i / size) + offsets[rank] + i % size;
    MPI_Alltoallv(out, own_counts, own_offsets, type, in, counts, offsets, type, WORLD);
    for (int i = 0; i < total; i++) CHECK(in[i] == 100 * rank + i), in[i] = -1;
    MPI_Ialltoallw(out, own_counts, byte_offsets[0], types, in, counts, byte_offsets[1], types, WORLD, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < total; i++) CHECK(in[i] == 100 * rank + i);
    MPI_Type_free(&derived);
}

static void test_persistent_requests_start_in_any_order(void) {
    MPI_Request requests[2];
    int sums[2] = {1, 100};
    for (int i = 0; i < 2; i++) MPI_Allreduce_init(MPI_IN_PLACE, &sums[i], 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL, &requests[i]);
    for (int i = 0; i < 2; i++) MPI_Start(&requests[(rank + i) % 2]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    CHECK(sums[0] == size && sums[1] == 100 * size);
    for (int i = 0; i < 2; i++) MPI_Request_free(&requests[i]);
}

/* Rank 0 is a server, and the other ranks are its clients. */
static void test_intercommunicator(void) {
    MPI_Comm group, inter, merged;
    int is_client = rank > 0, remote, sum, merged_rank;
    MPI_Comm_split(WORLD, is_client, 0, &group);
    MPI_Intercomm_create(group, 0, WORLD, !is_client, 5, &inter);
    MPI_Comm_remote_size(inter, &remote);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, inter);
    CHECK(is_client ? remote == 1 && sum == 0 : remote == size - 1 && sum == size * (size - 1) / 2);
    /* The server gets all three elements, and the first client all three of the server's. */
    long digits[3] = {rank + 1, rank + 1, rank + 1}, result[3] = {0}, client_digits = 0;
    int counts[size];
    MPI_Request request;
    MPI_Op op;
    for (int i = 0; i < size; i++) counts[i] = i ? 0 : 3, client_digits = client_digits * 10 + (i ? i + 1 : 0);
    MPI_Op_create(append_digits, 0, &op);
    MPI_Ireduce_scatter(digits, result, counts, MPI_LONG, op, inter, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(result[2] == (rank == 0 ? client_digits : rank == 1));
    MPI_Reduce(digits, result, 1, MPI_LONG, op, is_client ? 0 : MPI_ROOT, inter);
    CHECK(is_client || result[0] == client_digits);
    MPI_Op_free(&op);
    MPI_Intercomm_merge(inter, !is_client, &merged);
    MPI_Comm_rank(merged, &merged_rank);
    CHECK(merged_rank == previous);
    MPI_Comm_free(&merged);
    MPI_Comm_disconnect(&inter);
    MPI_Comm_free(&group);
}

static void test(void) {
    test_reductions();
    test_data_movement();
    test_fast_and_general_paths_interoperate();
    test_vector_collectives();
    test_persistent_requests_start_in_any_order();
    test_intercommunicator();
}
