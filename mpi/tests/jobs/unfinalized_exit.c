/* Rank 1 returns argv[1] from main without MPI_Finalize, with operations pending on its stack and an exclusive lock.
   Rank 0 checks what arrives after that process has exited. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (printf("line %d: %s\n", __LINE__, #condition), exit(2)))
#define WORLD MPI_COMM_WORLD
enum { MESSAGE_COUNT = 100, LONG_LEN = 600000 };

int main(int argc, char **argv) {
    int rank, value, process_id = getpid(), *base, text_len;
    char data[LONG_LEN], incoming[LONG_LEN], text[MPI_MAX_ERROR_STRING];
    MPI_Request requests[2];
    MPI_Win window;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Win_allocate(sizeof(int), 1, MPI_INFO_NULL, WORLD, &base, &window);
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN);
    for (int index = 0; index < LONG_LEN; index++) data[index] = index % 127;
    if (rank == 1) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Put(&rank, 1, MPI_INT, 0, 0, 1, MPI_INT, window);
        MPI_Win_flush(0, window);
        MPI_Irecv(incoming, LONG_LEN, MPI_CHAR, 0, 0, WORLD, &requests[0]);
        MPI_Send(&process_id, 1, MPI_INT, 0, 0, WORLD);
        MPI_Buffer_attach(MPI_BUFFER_AUTOMATIC, 0);
        MPI_Bsend(data, LONG_LEN, MPI_CHAR, 0, 1, WORLD);
        MPI_Isend(data, LONG_LEN, MPI_CHAR, 0, 2, WORLD, &requests[1]);
        for (int index = 0; index < MESSAGE_COUNT; index++) MPI_Send(&index, 1, MPI_INT, 0, 2, WORLD);
        return atoi(argv[1]);
    }
    MPI_Recv(&process_id, 1, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(MPI_Recv(NULL, 0, MPI_INT, 1, 3, WORLD, MPI_STATUS_IGNORE) == MPI_ERR_PROC_ABORTED);
    MPI_Error_string(MPI_ERR_PROC_ABORTED, text, &text_len);
    /* The process may still exist, but its stack frame does not. */
    CHECK(MPI_Send(data, LONG_LEN, MPI_CHAR, 1, 0, WORLD) == MPI_ERR_PROC_ABORTED);
    CHECK(MPI_Recv(incoming, LONG_LEN, MPI_CHAR, 1, 2, WORLD, MPI_STATUS_IGNORE) == MPI_ERR_PROC_ABORTED);
    while (kill(process_id, 0) == 0) usleep(2000);
    CHECK(MPI_Recv(incoming, LONG_LEN, MPI_CHAR, 1, 1, WORLD, MPI_STATUS_IGNORE) == MPI_SUCCESS);
    CHECK(memcmp(incoming, data, LONG_LEN) == 0);
    for (int index = 0; index < MESSAGE_COUNT; index++)
        CHECK(MPI_Recv(&value, 1, MPI_INT, 1, 2, WORLD, MPI_STATUS_IGNORE) == MPI_SUCCESS && value == index);
    int lock_result = MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    CHECK((lock_result ? lock_result : MPI_Win_unlock(0, window)) == MPI_ERR_PROC_ABORTED);
    printf("delivered; %s\n", text);
    return MPI_Finalize();
}
