#include "check.h"

static int deleted_sum, raised_code;

static int delete_attribute(MPI_Comm comm, int key, void *value, void *state) {
    return (void)comm, (void)key, (void)state, deleted_sum += *(int *)value, MPI_SUCCESS;
}
static void record_error(MPI_Comm *comm, int *code, ...) { (void)comm, raised_code = *code; }

static void test_attributes_are_copied_and_deleted(void) {
    MPI_Comm first, second;
    int key, five = 5, *value, flag, comparison;
    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, delete_attribute, &key, NULL);
    MPI_Comm_dup(WORLD, &first);
    MPI_Comm_set_attr(first, key, &five);
    MPI_Comm_dup(first, &second);
    MPI_Comm_get_attr(second, key, &value, &flag);
    MPI_Comm_compare(first, second, &comparison);
    CHECK(flag && value == &five && comparison == MPI_CONGRUENT);
    MPI_Comm_free_keyval(&key);
    MPI_Comm_free(&first);
    MPI_Comm_free(&second);
    CHECK(deleted_sum == 10);
}

static void test_errors_invoke_handler(void) {
    MPI_Errhandler handler;
    MPI_Request request;
    MPI_Comm comm;
    char text[MPI_MAX_ERROR_STRING];
    int two[2] = {0}, one, len;
    MPI_Comm_create_errhandler(record_error, &handler);
    MPI_Comm_set_errhandler(WORLD, handler);
    MPI_Errhandler_free(&handler);
    CHECK(MPI_Send(two, 1, MPI_INT, size, 0, WORLD) == MPI_ERR_RANK && raised_code == MPI_ERR_RANK);
    CHECK(MPI_Send(two, -1, MPI_INT, 0, 0, WORLD) == MPI_ERR_COUNT);
    CHECK(MPI_Send(two, 1, MPI_DATATYPE_NULL, 0, 0, WORLD) == MPI_ERR_TYPE);
    MPI_Irecv(&one, 1, MPI_INT, previous, 0, WORLD, &request);
    MPI_Send(two, 2, MPI_INT, next, 0, WORLD);
    CHECK(MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_ERR_TRUNCATE && raised_code == MPI_ERR_TRUNCATE);
    CHECK(MPI_Cart_create(WORLD, 1, &size, two, 0, &comm) == MPI_ERR_UNSUPPORTED_OPERATION);
    MPI_Error_string(raised_code, text, &len);
    CHECK(strstr(text, "MPI_Cart_create"));
}

static void test_request_outlives_communicator(void) {
    MPI_Request request;
    MPI_Comm comm;
    int two[2] = {0}, one;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    MPI_Irecv(&one, 1, MPI_INT, previous, 0, comm, &request);
    MPI_Send(two, 2, MPI_INT, next, 0, comm);
    MPI_Comm_free(&comm);
    CHECK(MPI_Wait(&request, MPI_STATUS_IGNORE) == MPI_ERR_TRUNCATE);
}

static void test_info_and_groups(void) {
    MPI_Info info;
    MPI_Group all, others;
    MPI_Comm comm;
    char value[3];
    int len = sizeof value, flag, new_rank;
    MPI_Info_create(&info);
    MPI_Info_set(info, "color", "green");
    MPI_Info_get_string(info, "color", &len, value, &flag);
    MPI_Info_free(&info);
    CHECK(flag && len == 6 && !strcmp(value, "gr"));
    MPI_Comm_group(WORLD, &all);
    MPI_Group_range_incl(all, 1, (int[][3]){{size - 1, 1, -1}}, &others);
    MPI_Comm_create(WORLD, others, &comm);
    CHECK(rank ? !MPI_Comm_rank(comm, &new_rank) && new_rank == size - 1 - rank : comm == MPI_COMM_NULL);
}

static int barrier_count;

int MPI_Barrier(MPI_Comm comm) {
    CHECK(++barrier_count < 100);
    return PMPI_Barrier(comm);
}

static void test_profiler_intercepts_call_once(void) {
    int before = barrier_count;
    CHECK(!MPI_Barrier(WORLD) && barrier_count == before + 1);
}

static void test(void) {
    test_profiler_intercepts_call_once();
    test_attributes_are_copied_and_deleted();
    test_errors_invoke_handler();
    test_request_outlives_communicator();
    test_info_and_groups();
}
