/* A truncated receive reports its source, its tag and the count that it stored, in every completion call. */
#include "check.h"

enum Call {
    RECV, MRECV, SENDRECV, SENDRECV_REPLACE, WAIT, TEST, GET_STATUS, WAITANY, TESTANY, WAITALL, TESTALL, WAITSOME,
    TESTSOME, PERSISTENT, ISENDRECV, CALL_COUNT
};
enum { LARGE_COUNT = 80000 };

static int data[LARGE_COUNT], buffer[LARGE_COUNT];

static int complete_request(enum Call call, MPI_Request *request, MPI_Status *status) {
    int code, index, flag = 1;
    do {
        switch (call) {
        case TEST: code = MPI_Test(request, &flag, status); break;
        case GET_STATUS: code = MPI_Request_get_status(*request, &flag, status); break;
        case WAITANY: code = MPI_Waitany(1, request, &index, status); break;
        case TESTANY: code = MPI_Testany(1, request, &index, &flag, status); break;
        case WAITALL: code = MPI_Waitall(1, request, status); break;
        case TESTALL: code = MPI_Testall(1, request, &flag, status); break;
        case WAITSOME: code = MPI_Waitsome(1, request, &flag, &index, status); break;
        case TESTSOME: code = MPI_Testsome(1, request, &flag, &index, status); break;
        default: code = MPI_Wait(request, status);
        }
    } while (!flag);
    if (*request != MPI_REQUEST_NULL) MPI_Request_free(request);
    CHECK((code == MPI_ERR_IN_STATUS) == (call >= WAITALL && call <= TESTSOME));
    return code == MPI_ERR_IN_STATUS ? status->MPI_ERROR : code;
}

static int receive_with(enum Call call, int count, MPI_Datatype type, MPI_Comm comm, MPI_Status *status) {
    const int source = MPI_ANY_SOURCE, tag = MPI_ANY_TAG;
    MPI_Request request;
    MPI_Message message;
    switch (call) {
    case RECV: return MPI_Recv(buffer, count, type, source, tag, comm, status);
    case MRECV:
        MPI_Mprobe(source, tag, comm, &message, MPI_STATUS_IGNORE);
        return MPI_Mrecv(buffer, count, type, &message, status);
    case SENDRECV:
        return MPI_Sendrecv(data, 0, MPI_INT, MPI_PROC_NULL, 0, buffer, count, type, source, tag, comm, status);
    case SENDRECV_REPLACE:
        return MPI_Sendrecv_replace(buffer, count, type, MPI_PROC_NULL, 0, source, tag, comm, status);
    case ISENDRECV:
        MPI_Isendrecv(data, 0, MPI_INT, MPI_PROC_NULL, 0, buffer, count, type, source, tag, comm, &request);
        break;
    case PERSISTENT:
        MPI_Recv_init(buffer, count, type, source, tag, comm, &request);
        MPI_Start(&request);
        break;
    default: MPI_Irecv(buffer, count, type, source, tag, comm, &request);
    }
    return complete_request(call, &request, status);
}

/* Rank 0 of the world is `destination` in `comm`, and rank 1 of the world is `source`. */
static void check_calls(MPI_Comm comm, int source, int destination, int count, MPI_Datatype type) {
    for (enum Call call = 0; call < CALL_COUNT; call++) {
        MPI_Status status = {.MPI_SOURCE = -77, .MPI_TAG = -77};
        int received_count;
        if (rank == 1) MPI_Send(data, count, MPI_INT, destination, 100 + call, comm);
        if (rank != 0) continue;
        CHECK(receive_with(call, count / 2, type, comm, &status) == MPI_ERR_TRUNCATE);
        MPI_Get_count(&status, type, &received_count);
        CHECK(status.MPI_SOURCE == source && status.MPI_TAG == 100 + (int)call && received_count == count / 2);
    }
}

static void test(void) {
    MPI_Comm group, intercommunicator;
    MPI_Datatype strided;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &strided);
    MPI_Type_commit(&strided);
    MPI_Comm_split(WORLD, rank == 0, rank, &group);
    MPI_Intercomm_create(group, 0, WORLD, rank == 0, 0, &intercommunicator);
    MPI_Comm_set_errhandler(intercommunicator, MPI_ERRORS_RETURN);
    check_calls(WORLD, 1, 0, 6, MPI_INT);
    check_calls(WORLD, 1, 0, 6, strided);
    check_calls(WORLD, 1, 0, LARGE_COUNT, MPI_INT);
    check_calls(intercommunicator, 0, 0, 6, MPI_INT);
    MPI_Comm_free(&intercommunicator);
    MPI_Comm_free(&group);
    MPI_Type_free(&strided);
}
