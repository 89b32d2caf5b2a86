/* Many pending sends are cancelled together, whichever protocol each one has used. */
#include "check.h"

enum { SEND_COUNT = 3000, MAX_LEN = 15000 };

/* Cancels the sends with even tags. With MAX_LEN they exceed the receiver's budget. */
static void cancel_even_sends(int len) {
    static char data[MAX_LEN], buffer[MAX_LEN];
    static MPI_Request requests[SEND_COUNT];
    MPI_Status status;
    int flag;
    for (int tag = 0; tag < SEND_COUNT && rank == 0; tag++) MPI_Isend(data, len, MPI_CHAR, 1, tag, WORLD, &requests[tag]);
    for (int tag = 0; tag < SEND_COUNT && rank == 0; tag += 2) MPI_Cancel(&requests[tag]);
    for (int tag = 0; tag < SEND_COUNT && rank == 0; tag += 2) {
        MPI_Wait(&requests[tag], &status);
        CHECK(!MPI_Test_cancelled(&status, &flag) && flag);
    }
    MPI_Barrier(WORLD);
    for (int tag = 1; tag < SEND_COUNT && rank == 1; tag += 2) {
        MPI_Recv(buffer, len, MPI_CHAR, 0, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_TAG == tag);
    }
    if (rank == 0) MPI_Waitall(SEND_COUNT, requests, MPI_STATUSES_IGNORE);
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &flag, MPI_STATUS_IGNORE);
    CHECK(!flag);
    MPI_Barrier(WORLD);
}

static void test(void) {
    cancel_even_sends(8);
    cancel_even_sends(MAX_LEN);
}
