/* Errors that belong to no communicator, and handles that have been freed. */
#include "check.h"

static MPI_Comm raised_on;

static void record_communicator(MPI_Comm *comm, int *code, ...) { (void)code, raised_on = *comm; }
static void reduce_nothing(void *input, void *inout, int *count, MPI_Datatype *type) {
    (void)input, (void)inout, (void)count, (void)type;
}

static void test_self_handler_replaces_world_handler(void) {
    MPI_Errhandler handler;
    MPI_Datatype type;
    MPI_Comm_create_errhandler(record_communicator, &handler);
    MPI_Comm_set_errhandler(WORLD, handler);
    CHECK(MPI_Type_contiguous(-1, MPI_INT, &type) == MPI_ERR_COUNT && raised_on == WORLD);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, handler);
    CHECK(MPI_Type_contiguous(-1, MPI_INT, &type) == MPI_ERR_COUNT && raised_on == MPI_COMM_SELF);
    MPI_Errhandler stale = handler;
    CHECK(!MPI_Errhandler_free(&handler) && MPI_Errhandler_free(&stale) == MPI_ERR_ERRHANDLER);
}

static void test_freed_objects(void) {
    MPI_Comm comm, stale_comm;
    MPI_Datatype type, stale_type, outer;
    MPI_Group group, stale_group;
    MPI_Info info, stale_info;
    MPI_Op op, stale_op;
    int value = 0;

    MPI_Comm_dup(WORLD, &comm), stale_comm = comm, MPI_Comm_free(&comm);
    MPI_Comm_dup(WORLD, &comm);
    CHECK(MPI_Send(&value, 1, MPI_INT, next, 0, stale_comm) == MPI_ERR_COMM);
    CHECK(MPI_Barrier(stale_comm) == MPI_ERR_COMM && MPI_Comm_free(&stale_comm) == MPI_ERR_COMM);
    CHECK(!MPI_Barrier(comm) && !MPI_Comm_free(&comm));

    MPI_Type_contiguous(3, MPI_INT, &type), MPI_Type_contiguous(2, type, &outer);
    stale_type = type, MPI_Type_free(&type);
    /* A second free must not release the reference that `outer` holds. */
    CHECK(MPI_Type_free(&stale_type) == MPI_ERR_TYPE);
    CHECK(!MPI_Type_size(outer, &value) && value == 6 * sizeof(int) && !MPI_Type_free(&outer));
    CHECK(MPI_Type_size(stale_type, &value) == MPI_ERR_TYPE);

    MPI_Comm_group(WORLD, &group), stale_group = group, MPI_Group_free(&group);
    CHECK(MPI_Group_size(stale_group, &value) == MPI_ERR_GROUP && MPI_Group_free(&stale_group) == MPI_ERR_GROUP);
    MPI_Info_create(&info), stale_info = info, MPI_Info_free(&info);
    CHECK(MPI_Info_set(stale_info, "a", "b") == MPI_ERR_INFO && MPI_Info_free(&stale_info) == MPI_ERR_INFO);
    MPI_Op_create(reduce_nothing, 1, &op), stale_op = op, MPI_Op_free(&op);
    CHECK(MPI_Reduce_local(&rank, &value, 1, MPI_INT, stale_op) == MPI_ERR_OP && MPI_Op_free(&stale_op) == MPI_ERR_OP);
}

static int delete_result;

static int check_and_delete(MPI_Comm comm, int key, void *value, void *state) {
    int comm_size;
    (void)key, (void)value, (void)state;
    CHECK(!MPI_Comm_size(comm, &comm_size) && comm_size == size);
    return delete_result;
}

/* A delete callback can use its communicator, and the handle stays valid if the callback fails. */
static void test_failed_free_keeps_handle(void) {
    MPI_Comm comm;
    int key;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, check_and_delete, &key, NULL);
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_attr(comm, key, NULL);
    delete_result = MPI_ERR_OTHER;
    CHECK(MPI_Comm_free(&comm) == MPI_ERR_OTHER && !MPI_Barrier(comm));
    delete_result = MPI_SUCCESS;
    CHECK(!MPI_Comm_free(&comm) && comm == MPI_COMM_NULL);
}

static void test_null_message(void) {
    MPI_Message message = MPI_MESSAGE_NULL;
    char text[MPI_MAX_ERROR_STRING];
    int len;
    MPI_Error_string(MPI_Mrecv_c(NULL, 0, MPI_INT, &message, MPI_STATUS_IGNORE), text, &len);
    CHECK(strstr(text, "MPI_ERR_ARG in MPI_Mrecv_c"));
}

static void test_freed_windows(void) {
    MPI_Win window, stale;
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    /* More rounds than the library keeps entries, so that they are reused. */
    for (int round = 0; round < 40; round++) {
        stale = window;
        CHECK(!MPI_Win_free(&window) && !MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window));
        CHECK(MPI_Win_lock(MPI_LOCK_SHARED, next, 0, stale) == MPI_ERR_WIN && MPI_Win_free(&stale) == MPI_ERR_WIN);
    }
    CHECK(!MPI_Win_free(&window));
}

static void test_completed_requests(void) {
    MPI_Request request, stale;
    int value, flag, index;
    MPI_Irecv(&value, 1, MPI_INT, rank, 0, WORLD, &request), stale = request;
    MPI_Send(&rank, 1, MPI_INT, rank, 0, WORLD);
    CHECK(!MPI_Wait(&request, MPI_STATUS_IGNORE) && value == rank);
    CHECK(MPI_Wait(&stale, MPI_STATUS_IGNORE) == MPI_ERR_REQUEST);
    CHECK(MPI_Test(&stale, &flag, MPI_STATUS_IGNORE) == MPI_ERR_REQUEST);
    CHECK(MPI_Waitany(1, &stale, &index, MPI_STATUS_IGNORE) == MPI_ERR_REQUEST);
    CHECK(MPI_Cancel(&stale) == MPI_ERR_REQUEST && MPI_Request_free(&stale) == MPI_ERR_REQUEST);

    MPI_Recv_init(&value, 1, MPI_INT, rank, 0, WORLD, &request), stale = request;
    CHECK(!MPI_Wait(&request, MPI_STATUS_IGNORE) && !MPI_Request_free(&request));
    CHECK(MPI_Start(&stale) == MPI_ERR_REQUEST && MPI_Request_free(&stale) == MPI_ERR_REQUEST);
}

static void test(void) {
    test_self_handler_replaces_world_handler();
    test_freed_objects();
    test_failed_free_keeps_handle();
    test_null_message();
    test_freed_windows();
    test_completed_requests();
}
