/* The `main` and the assertion macro of the test programs. Each runs on two or more ranks. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: rank %d: %s\n", __FILE__, __LINE__, rank, #condition), exit(1)))
#define WORLD MPI_COMM_WORLD
#ifndef THREADS
#define THREADS 1
#endif

static int rank, size, next, previous;

static void test(void);

int main(void) {
    int level, len;
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int required_level = THREADS > 1 || getenv("THREAD_MULTIPLE") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE;
    MPI_Init_thread(NULL, NULL, required_level, &level);
    MPI_Get_library_version(version, &len);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    CHECK(level == required_level && size > 1 && !strncmp(version, "Farside ", 8));
    next = (rank + 1) % size, previous = (rank + size - 1) % size;
    test();
    MPI_Finalize();
    puts("passed");
}
