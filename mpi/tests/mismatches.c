/* Collectives whose ranks disagree fail, and those that other MPI libraries accept succeed. */
#include "check.h"

/* At least one rank must fail, and each error must contain both texts. */
static void expect_mismatch(int code, const char *first, const char *second) {
    char text[MPI_MAX_ERROR_STRING];
    int len, failure_count = code != MPI_SUCCESS;
    MPI_Error_string(code, text, &len);
    if (code != MPI_SUCCESS && !(strstr(text, first) && strstr(text, second))) CHECK(!fprintf(stderr, "%s\n", text));
    CHECK(!MPI_Allreduce(MPI_IN_PLACE, &failure_count, 1, MPI_INT, MPI_SUM, WORLD) && failure_count > 0);
}

static void add_integers(void *input, void *inout, int *count, MPI_Datatype *type) {
    CHECK(*type == MPI_INT);
    for (int i = 0; i < *count; i++) ((int *)inout)[i] += ((int *)input)[i];
}

static void test_mismatched_arguments(void) {
    int value = 1, result, input[size], output[size], sent[size], received[size], offsets[size];
    MPI_Request request;
    MPI_Op op;
    MPI_Op_create(add_integers, 1, &op);
    expect_mismatch(MPI_Allreduce(&value, &result, 1, MPI_INT, rank ? MPI_SUM : op, WORLD), "Sum", "user-defined");
    expect_mismatch(MPI_Bcast(&value, rank ? 1 : 0, MPI_INT, 0, WORLD), "0 bytes", "4 bytes");
    MPI_Ireduce(&value, &result, 1, MPI_INT, MPI_SUM, rank == 1, WORLD, &request);
    expect_mismatch(MPI_Wait(&request, MPI_STATUS_IGNORE), "root 0", "root 1");
    MPI_Op_free(&op);

    /* Ranks 0 and 1 each expect an element that the other does not send. */
    for (int i = 0; i < size; i++) input[i] = sent[i] = 0, received[i] = rank + i == 1, offsets[i] = i;
    int code = MPI_Alltoallv(input, sent, offsets, MPI_INT, output, received, offsets, MPI_INT, WORLD);
    CHECK((code != MPI_SUCCESS) == (rank < 2));
    expect_mismatch(code, "same counts", "rank");
}

static void test_counts_as_upper_bounds(void) {
    int values[3] = {rank, rank, rank}, all[2 * size], counts[size], offsets[size];
    for (int i = 0; i < size; i++) all[2 * i] = all[2 * i + 1] = -1, counts[i] = 2, offsets[i] = 2 * i;
    CHECK(!MPI_Gatherv(values, rank != 1, MPI_INT, all, counts, offsets, MPI_INT, 0, WORLD));
    for (int i = 0; rank == 0 && i < size; i++) CHECK(all[2 * i] == (i == 1 ? -1 : i) && all[2 * i + 1] == -1);

    for (int i = 0; i < 2 * size; i++) all[i] = 10 + i;
    CHECK(!MPI_Scatterv(all, counts, offsets, MPI_INT, values, 3, MPI_INT, 1, WORLD));
    CHECK(values[0] == 10 + 2 * rank && values[1] == 11 + 2 * rank && values[2] == rank);

    int code = MPI_Gatherv(values, rank == 1 ? 3 : 2, MPI_INT, all, counts, offsets, MPI_INT, 0, WORLD);
    CHECK(code == (rank == 0 ? MPI_ERR_TRUNCATE : MPI_SUCCESS));
    expect_mismatch(code, "gatherv: rank 1 sent 12 bytes", "rank 0 expected 8");
}

/* `expected_count` ranks contribute to each rank's sums. */
static void test_blocking_and_nonblocking_order(MPI_Comm comm, int expected_count) {
    int small = 1, large = 100, small_sum, large_sum;
    MPI_Request request;
    if (rank == 1) MPI_Iallreduce(&large, &large_sum, 1, MPI_INT, MPI_SUM, comm, &request);
    CHECK(!MPI_Allreduce(&small, &small_sum, 1, MPI_INT, MPI_SUM, comm));
    if (rank != 1) MPI_Iallreduce(&large, &large_sum, 1, MPI_INT, MPI_SUM, comm, &request);
    CHECK(!MPI_Wait(&request, MPI_STATUS_IGNORE) && small_sum == expected_count && large_sum == 100 * expected_count);
}

static void test_intercommunicator(void) {
    MPI_Comm group, inter;
    int remote_size, value = rank, result = -1;
    MPI_Comm_split(WORLD, rank > 0, 0, &group);
    MPI_Intercomm_create(group, 0, WORLD, rank == 0, 0, &inter);
    MPI_Comm_set_errhandler(inter, MPI_ERRORS_RETURN);
    MPI_Comm_remote_size(inter, &remote_size);
    test_blocking_and_nonblocking_order(inter, remote_size);
    /* The ranks pass three different values for the root. */
    int root = rank == 0 ? 0 : rank == 1 ? MPI_ROOT : MPI_PROC_NULL;
    CHECK(!MPI_Bcast(&value, 1, MPI_INT, root, inter) && value == (rank < 2 ? 1 : rank));
    CHECK(!MPI_Reduce(&rank, &result, 1, MPI_INT, MPI_MAX, root, inter) && result == (rank == 1 ? 0 : -1));
    expect_mismatch(MPI_Allreduce(&value, &result, 1, MPI_INT, rank ? MPI_MIN : MPI_MAX, inter), "Min", "Max");
    MPI_Comm_free(&inter);
    MPI_Comm_free(&group);
}

static void test_equivalent_arguments(void) {
    int pair[2] = {rank, -rank}, sum = 1;
    MPI_Datatype pair_type;
    MPI_Op ops[2];
    MPI_Type_contiguous(2, MPI_INT, &pair_type);
    MPI_Type_commit(&pair_type);
    CHECK(!MPI_Bcast(pair, rank ? 2 : 1, rank ? MPI_INT : pair_type, 1, WORLD) && pair[1] == -1);
    for (int i = 0; i < 2; i++) MPI_Op_create(add_integers, 1, &ops[i]);
    CHECK(!MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, ops[rank % 2], WORLD) && sum == size);
}

static void test(void) {
    MPI_Comm copy;
    MPI_Request request;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    test_mismatched_arguments();
    test_counts_as_upper_bounds();
    test_blocking_and_nonblocking_order(WORLD, size);
    MPI_Comm_idup(WORLD, &copy, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    test_blocking_and_nonblocking_order(copy, size);
    test_intercommunicator();
    test_equivalent_arguments();
}
