#include "check.h"
#include <signal.h>

/* MPICH's header does not declare these. */
int MPIX_Comm_get_failed(MPI_Comm, MPI_Group *);
int MPIX_Comm_shrink(MPI_Comm, MPI_Comm *);

static void test(void) {
    MPI_Group all, failed;
    MPI_Comm survivors;
    int count, failed_rank;
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    if (rank == 1) raise(SIGKILL);
    CHECK(MPI_Recv(&count, 1, MPI_INT, 1, 0, WORLD, MPI_STATUS_IGNORE) == MPI_ERR_PROC_ABORTED);
    /* A rank with no connection to rank 1 must wait for the failure notification. */
    while (!MPIX_Comm_get_failed(WORLD, &failed) && !MPI_Group_size(failed, &count) && count == 0) {}
    MPI_Comm_group(WORLD, &all);
    MPI_Group_translate_ranks(failed, 1, &(int){0}, all, &failed_rank);
    CHECK(count == 1 && failed_rank == 1);
    /* The receive completes although the send fails. */
    if (rank == 2) MPI_Recv(NULL, 0, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE), MPI_Ssend(&rank, 1, MPI_INT, 0, 0, WORLD);
    if (rank == 0) {
        MPI_Send(NULL, 0, MPI_INT, 2, 0, WORLD);
        CHECK(MPI_Sendrecv(&rank, 1, MPI_INT, 1, 0, &failed_rank, 1, MPI_INT, 2, 0, WORLD, MPI_STATUS_IGNORE) && failed_rank == 2);
    }
    CHECK(!MPIX_Comm_shrink(WORLD, &survivors) && !MPI_Allreduce(MPI_IN_PLACE, &count, 1, MPI_INT, MPI_SUM, survivors));
    CHECK(count == size - 1);
}
