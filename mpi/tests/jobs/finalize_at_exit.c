/* MPI_Finalize runs in an exit handler that was registered before MPI_Init (argv[1] is `atexit`), or in a destructor.
   A forked child runs the same handler, and a generalized request is never completed. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static int is_child, uses_destructor;

/* Exit handlers run after the destructors of thread-local storage. */
static int has_error_details(void) {
    char text[MPI_MAX_ERROR_STRING];
    int text_len;
    MPI_Error_string(MPI_Send(NULL, 0, MPI_INT, 99, 0, MPI_COMM_WORLD), text, &text_len);
    return strstr(text, "MPI_ERR_RANK in MPI_Send") != NULL;
}

static void finalize(void) {
    int count = is_child ? 0 : has_error_details();
    if (!is_child) MPI_Allreduce(MPI_IN_PLACE, &count, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (MPI_Finalize() == MPI_SUCCESS && !is_child) printf("%d ranks finalized\n", count);
}

__attribute__((destructor)) static void finalize_in_destructor(void) {
    if (uses_destructor) finalize();
}

int main(int argc, char **argv) {
    int status;
    MPI_Request request;
    uses_destructor = strcmp(argv[1], "atexit") != 0;
    if (!uses_destructor) atexit(finalize);
    MPI_Init(&argc, &argv);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    MPI_Grequest_start(NULL, NULL, NULL, NULL, &request);
    if ((is_child = fork() == 0)) return 0;
    wait(&status);
    return status != 0 || !has_error_details();
}
