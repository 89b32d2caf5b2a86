/* Lines that were printed without fflush appear although the rank is killed: before MPI_Init, or with any argument after it. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>

int main(int argc, char **argv) {
    if (argc > 1) MPI_Init(&argc, &argv);
    puts("printed before the crash");
    return raise(SIGKILL);
}
