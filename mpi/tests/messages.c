#include "check.h"

#include <unistd.h>

enum { LARGE_COUNT = 100000 };
static int out[LARGE_COUNT], in[LARGE_COUNT];

static void test_send_modes(int count) {
    int (*const sends[])(const void *, int, MPI_Datatype, int, int, MPI_Comm) = {MPI_Send, MPI_Ssend, MPI_Bsend, PMPI_Send};
    for (int mode = 0; mode < 4; mode++) {
        MPI_Request request;
        MPI_Status status;
        MPI_Count received_count;
        for (int i = 0; i < count; i++) out[i] = rank + i + mode;
        MPI_Irecv_c(in, LARGE_COUNT, MPI_INT, MPI_ANY_SOURCE, mode, WORLD, &request);
        sends[mode](out, count, MPI_INT, next, mode, WORLD);
        MPI_Wait(&request, &status);
        MPI_Get_count_c(&status, MPI_INT, &received_count);
        CHECK(request == MPI_REQUEST_NULL && status.MPI_SOURCE == previous && status.MPI_TAG == mode && received_count == count);
        for (int i = 0; i < count; i++) CHECK(in[i] == previous + i + mode);
    }
}

static void test_persistent_requests_restart(void) {
    MPI_Request requests[2];
    int index;
    MPI_Recv_init(in, 1, MPI_INT, previous, 7, WORLD, &requests[0]);
    MPI_Send_init(out, 1, MPI_INT, next, 7, WORLD, &requests[1]);
    for (int round = 0; round < 5; round++) {
        out[0] = round;
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(in[0] == round);
    }
    MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE);
    CHECK(index == MPI_UNDEFINED && requests[0] != MPI_REQUEST_NULL);
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);
}

static void test_probe_cancel_and_proc_null(void) {
    MPI_Request request;
    MPI_Message message;
    MPI_Status status;
    int flag, count;
    MPI_Irecv(in, 1, MPI_INT, previous, 99, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &flag);
    CHECK(flag);

    MPI_Isend(&rank, 1, MPI_INT, next, 8, WORLD, &request);
    MPI_Mprobe(previous, 8, WORLD, &message, &status);
    MPI_Iprobe(previous, 8, WORLD, &flag, MPI_STATUS_IGNORE);
    MPI_Mrecv(in, 1, MPI_INT, &message, &status);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(!flag && in[0] == previous && message == MPI_MESSAGE_NULL);

    MPI_Sendrecv_replace(in, 1, MPI_INT, MPI_PROC_NULL, 0, MPI_PROC_NULL, 0, WORLD, &status);
    MPI_Get_count(&status, MPI_INT, &count);
    CHECK(status.MPI_SOURCE == MPI_PROC_NULL && status.MPI_TAG == MPI_ANY_TAG && count == 0);
}

static void test_immediate_send_has_valid_request(void) {
    MPI_Request requests[3] = {MPI_REQUEST_NULL};
    int index, flag;
    for (int i = 1; i < 3; i++) MPI_Isend(&rank, 1, MPI_INT, next, 9, WORLD, &requests[i]);
    for (int i = 1; i < 3; i++) MPI_Recv(in, 1, MPI_INT, previous, 9, WORLD, MPI_STATUS_IGNORE);
    MPI_Request_free(&requests[2]);
    MPI_Request_get_status(requests[1], &flag, MPI_STATUS_IGNORE);
    MPI_Waitany(3, requests, &index, MPI_STATUS_IGNORE);
    CHECK(index == 1 && requests[1] == MPI_REQUEST_NULL && requests[2] == MPI_REQUEST_NULL);
}

static void test_cancel_of_each_send_kind(int len) {
    MPI_Request requests[3];
    MPI_Status statuses[3];
    int flag;
    MPI_Isend(out, len, MPI_INT, next, 10, WORLD, &requests[0]);
    MPI_Ibsend(out, len, MPI_INT, next, 10, WORLD, &requests[1]);
    MPI_Send_init(out, len, MPI_INT, next, 10, WORLD, &requests[2]);
    MPI_Start(&requests[2]);
    /* The mpi crate cancels through a copy of the handle. */
    for (int i = 0; i < 3; i++) MPI_Cancel(&(MPI_Request){requests[i]});
    MPI_Waitall(3, requests, statuses);
    for (int i = 0; i < 3; i++) CHECK(!MPI_Test_cancelled(&statuses[i], &flag) && flag);
    MPI_Barrier(WORLD);
    MPI_Request_free(&requests[2]);
    CHECK(!MPI_Iprobe(previous, 10, WORLD, &flag, MPI_STATUS_IGNORE) && !flag);
    MPI_Barrier(WORLD);
}

static void test_cancel_after_get_status_has_no_effect(void) {
    MPI_Request request;
    MPI_Status status;
    int flag;
    MPI_Ibsend(&rank, 1, MPI_INT, next, 11, WORLD, &request);
    MPI_Request_get_status(request, &flag, &status);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    CHECK(!MPI_Test_cancelled(&status, &flag) && !flag);
    MPI_Isend(&rank, 1, MPI_INT, next, 12, WORLD, &request);
    MPI_Cancel(&request);
    request = MPI_Request_fromint(MPI_Request_toint(request));
    MPI_Wait(&request, &status);
    CHECK(!MPI_Test_cancelled(&status, &flag) && flag);
    MPI_Barrier(WORLD);
    CHECK(!MPI_Recv(in, 1, MPI_INT, previous, 11, WORLD, &status) && in[0] == previous);
}

static int query_request(void *state, MPI_Status *status) {
    MPI_Status_set_cancelled(status, 0);
    return MPI_Status_set_elements(status, MPI_INT, ++*(int *)state);
}
static int free_request(void *state) { return *(int *)state += 10, MPI_SUCCESS; }
static int cancel_request(void *state, int is_complete) { return (void)state, (void)is_complete, MPI_SUCCESS; }

static void test_generalized_request(void) {
    MPI_Request request;
    MPI_Status status;
    int state = 2, flag, count;
    MPI_Grequest_start(query_request, free_request, cancel_request, &state, &request);
    MPI_Test(&request, &flag, &status);
    CHECK(!flag && state == 2);
    MPI_Grequest_complete(request);
    MPI_Wait(&request, &status);
    MPI_Get_count(&status, MPI_INT, &count);
    CHECK(count == 3 && state == 13);
}

/* These requests complete without a message of their own, after a first call has found them pending. */
static void test_testany_sees_collectives_and_generalized_requests(void) {
    MPI_Request requests[2];
    int state = 0, index, flag;
    MPI_Grequest_start(query_request, free_request, cancel_request, &state, &requests[0]);
    if (rank == 1) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Ibarrier(WORLD, &requests[1]);
    MPI_Testany(2, requests, &index, &flag, MPI_STATUS_IGNORE);
    if (rank == 0) CHECK(!flag), MPI_Send(NULL, 0, MPI_INT, 1, 0, WORLD);
    while (!flag) MPI_Testany(2, requests, &index, &flag, MPI_STATUS_IGNORE);
    CHECK(index == 1);
    MPI_Grequest_complete(requests[0]);
    MPI_Testany(2, requests, &index, &flag, MPI_STATUS_IGNORE);
    CHECK(flag && index == 0);
}

static void test_isendrecv_can_be_freed_but_not_cancelled(void) {
    static int sent = 5, received;
    MPI_Request request;
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    MPI_Isendrecv(&sent, 1, MPI_INT, MPI_PROC_NULL, 0, &received, 1, MPI_INT, rank, 0, comm, &request);
    CHECK(MPI_Cancel(&request) == MPI_ERR_REQUEST);
    MPI_Request_free(&request);
    MPI_Ssend(&sent, 1, MPI_INT, rank, 0, comm);
    CHECK(received == 5);
    MPI_Comm_free(&comm);
}

enum { ARRAY_LEN = 300 };

/* Sends to itself, so the receive with `tag` is complete on return. */
static void complete_receive(int tag) { MPI_Ssend(&tag, 1, MPI_INT, 0, tag, MPI_COMM_SELF); }

static void post_receive(int tag, MPI_Request *request) { MPI_Irecv(in + tag, 1, MPI_INT, 0, tag, MPI_COMM_SELF, request); }

/* Compares the array calls with a model, while requests complete, move, restart and are freed. */
static void test_array_calls_follow_changes_of_the_array(void) {
    enum { INACTIVE, PENDING, COMPLETE };
    static struct { int state, tag; } model[ARRAY_LEN], swapped;
    MPI_Request requests[ARRAY_LEN], request;
    MPI_Status statuses[ARRAY_LEN];
    int indices[ARRAY_LEN], count, flag;
    /* Each tenth tag has a persistent request. */
    for (int i = 0; i < ARRAY_LEN; i++) {
        requests[i] = MPI_REQUEST_NULL, model[i].tag = i;
        if (i % 10 == 0) MPI_Recv_init(in + i, 1, MPI_INT, 0, i, MPI_COMM_SELF, &requests[i]);
    }
    srand(rank);
    for (int step = 0; step < 6000; step++) {
        int i = rand() % ARRAY_LEN, j = rand() % ARRAY_LEN, tag = model[i].tag, action = rand() % 8;
        if (model[i].state == INACTIVE) {
            tag % 10 ? post_receive(tag, &requests[i]) : (void)MPI_Start(&requests[i]);
            model[i].state = PENDING;
        } else if (action < 2) {
            request = requests[i], requests[i] = requests[j], requests[j] = request;
            swapped = model[i], model[i] = model[j], model[j] = swapped;
        } else if (action == 2 && model[i].state == PENDING && tag % 10) {
            /* The new request may get the same handle, while the freed one is still pending. */
            MPI_Request_free(&requests[i]);
            MPI_Irecv(in + ARRAY_LEN, 1, MPI_INT, MPI_PROC_NULL, 0, MPI_COMM_SELF, &requests[i]);
            MPI_Request_get_status_any(i + 1, requests, &count, &flag, MPI_STATUS_IGNORE);
            CHECK(flag && count <= i);
            MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
            complete_receive(tag), model[i].state = INACTIVE;
        } else if (model[i].state == PENDING) {
            complete_receive(tag), model[i].state = COMPLETE;
        }
        /* More completions than the library logs. */
        for (int k = 0; step % 1000 == 0 && k < 300; k++)
            post_receive(ARRAY_LEN, &request), complete_receive(ARRAY_LEN), MPI_Wait(&request, MPI_STATUS_IGNORE);

        int start = rand() % 4 ? 0 : rand() % 7, len = rand() % 4 ? ARRAY_LEN - start : j / 2, state_counts[3] = {0};
        for (int k = 0; k < len; k++) state_counts[model[start + k].state]++;
        int call = rand() % 6, is_active = state_counts[INACTIVE] < len, has_complete = state_counts[COMPLETE] > 0;
        if (call == 0) {
            MPI_Request_get_status_all(len, requests + start, &flag, MPI_STATUSES_IGNORE);
            CHECK(flag == (state_counts[PENDING] == 0));
            continue;
        } else if (call < 4) {
            if (call == 1 && has_complete) MPI_Waitany(len, requests + start, indices, statuses), flag = 1;
            else MPI_Testany(len, requests + start, indices, &flag, statuses);
            count = indices[0] != MPI_UNDEFINED;
            CHECK(flag == (has_complete || !is_active) && count == has_complete);
        } else {
            (call == 4 && has_complete ? MPI_Waitsome : MPI_Testsome)(len, requests + start, &count, indices, statuses);
            CHECK(count == (is_active ? state_counts[COMPLETE] : MPI_UNDEFINED));
        }
        for (int k = 0; k < count; k++) {
            int index = start + indices[k];
            CHECK(model[index].state == COMPLETE && statuses[k].MPI_TAG == model[index].tag);
            model[index].state = INACTIVE;
        }
    }
    for (int i = 0; i < ARRAY_LEN; i++)
        if (model[i].state == PENDING) complete_receive(model[i].tag);
    CHECK(!MPI_Testall(ARRAY_LEN, requests, &flag, MPI_STATUSES_IGNORE) && flag);
    for (int i = 0; i < ARRAY_LEN; i++)
        if (model[i].tag % 10 == 0) MPI_Request_free(&requests[i]);
}

/* The second sleep is long enough for the waiting rank to park. */
static void test_waitany_blocks_until_a_message_arrives(void) {
    MPI_Request requests[2];
    MPI_Barrier(WORLD);
    for (int tag = 0; rank == 0 && tag < 2; tag++) MPI_Irecv(in + tag, 1, MPI_INT, 1, tag, WORLD, &requests[tag]);
    for (int tag = 1, index; tag >= 0; tag--) {
        if (rank == 1) usleep(tag ? 100 : 60000), MPI_Send(&tag, 1, MPI_INT, 0, tag, WORLD);
        if (rank == 0) CHECK(!MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE) && in[index] == index);
    }
    MPI_Barrier(WORLD);
}

static void test(void) {
    test_array_calls_follow_changes_of_the_array();
    test_waitany_blocks_until_a_message_arrives();
    test_isendrecv_can_be_freed_but_not_cancelled();
    static char buffer[3 * (sizeof out + MPI_BSEND_OVERHEAD)];
    MPI_Buffer_attach(buffer, sizeof buffer);
    test_send_modes(0);
    test_send_modes(3);
    test_send_modes(LARGE_COUNT);
    test_persistent_requests_restart();
    test_probe_cancel_and_proc_null();
    test_immediate_send_has_valid_request();
    test_cancel_after_get_status_has_no_effect();
    test_cancel_of_each_send_kind(1);
    test_cancel_of_each_send_kind(LARGE_COUNT);
    test_generalized_request();
    test_testany_sees_collectives_and_generalized_requests();
}
