/* A fatal error names its code and its call, even if the program has given that code no string. */
#include <mpi.h>

int main(void) {
    int code;
    MPI_Init(0, 0);
    MPI_Add_error_code(MPI_ERR_OTHER, &code);
    MPI_Comm_call_errhandler(MPI_COMM_WORLD, code);
    return MPI_Finalize();
}
