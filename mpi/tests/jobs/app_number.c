/* Rank 0 prints every rank's MPI_APPNUM, or -1 where it is unset. */
#include <mpi.h>
#include <stdio.h>

int main(void) {
    int rank, size, is_set, *attribute;
    MPI_Init(0, 0);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &attribute, &is_set);
    int app_number = is_set ? *attribute : -1, app_numbers[size];
    MPI_Gather(&app_number, 1, MPI_INT, app_numbers, 1, MPI_INT, 0, MPI_COMM_WORLD);
    for (int index = 0; rank == 0 && index < size; index++) printf("%d%c", app_numbers[index], index + 1 < size ? ' ' : '\n');
    return MPI_Finalize();
}
