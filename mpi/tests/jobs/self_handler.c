/* A fatal handler that the program has set on MPI_COMM_SELF takes precedence over MPI_COMM_WORLD's, for an error with no communicator. */
#include <mpi.h>

int main(void) {
    MPI_Datatype type;
    MPI_Init(0, 0);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_ARE_FATAL);
    MPI_Type_contiguous(-1, MPI_INT, &type);
    return MPI_Finalize();
}
