/* Ranks 4 and 5 each have a buffered send to a rank to which they cannot connect for lack of file descriptors.
   Rank 5 detaches its buffer, while rank 4 finalizes. Rank 4 prints both errors. */
#include <mpi.h>
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>

enum { DESCRIPTOR_LIMIT = 64, FINALIZING_RANK = 4, DETACHING_RANK = 5 };

int main(int argc, char **argv) {
    int rank, value = 0, len;
    void *buffer;
    char detach_error[MPI_MAX_ERROR_STRING], finalize_error[MPI_MAX_ERROR_STRING];
    /* The library gets only descriptors above the limit, so closing one makes none available. */
    for (int index = 0; index < DESCRIPTOR_LIMIT; index++)
        if (dup(STDERR_FILENO) < 0) return 2;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    /* The abort of rank 4 terminates the other ranks. */
    while (rank != FINALIZING_RANK && rank != DETACHING_RANK) pause();
    int partner = FINALIZING_RANK + DETACHING_RANK - rank;
    MPI_Sendrecv_replace(&value, 1, MPI_INT, partner, 0, partner, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    if (setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT})) return 2;
    while (dup(STDERR_FILENO) >= 0) {}
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    if (rank == DETACHING_RANK) MPI_Buffer_attach(MPI_BUFFER_AUTOMATIC, 0);
    else MPI_Comm_attach_buffer(MPI_COMM_WORLD, MPI_BUFFER_AUTOMATIC, 0);
    MPI_Bsend(&value, 1, MPI_INT, rank - 3, 0, MPI_COMM_WORLD);
    if (rank == DETACHING_RANK) {
        MPI_Error_string(MPI_Buffer_detach(&buffer, &len), detach_error, &len);
        MPI_Send(detach_error, len + 1, MPI_CHAR, partner, 0, MPI_COMM_WORLD);
        for (;;) pause();
    }
    MPI_Error_string(MPI_Finalize(), finalize_error, &len);
    MPI_Recv(detach_error, sizeof detach_error, MPI_CHAR, partner, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    printf("%s | %s\n", detach_error, finalize_error);
    return MPI_Abort(MPI_COMM_WORLD, 1);
}
