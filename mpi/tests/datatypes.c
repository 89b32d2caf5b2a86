#include "check.h"
#include <stddef.h>

static MPI_Datatype commit_type(MPI_Datatype type) { return MPI_Type_commit(&type), type; }

/* Sends a grid that holds 0, 1, 2... as `type`, which must select the `count` ints in `expected`. */
static void check_selection(MPI_Datatype type, int count, const int *expected) {
    int grid[64], received[64], packed[64], position = 0, bytes;
    for (int i = 0; i < 64; i++) grid[i] = i;
    MPI_Sendrecv(grid, 1, type = commit_type(type), next, 0, received, count, MPI_INT, previous, 0, WORLD, MPI_STATUS_IGNORE);
    MPI_Pack(grid, 1, type, packed, sizeof packed, &position, WORLD);
    MPI_Type_size(type, &bytes);
    CHECK(bytes == count * 4 && position == bytes && !memcmp(received, expected, bytes) && !memcmp(packed, expected, bytes));
    MPI_Type_free(&type);
}

static void test_constructors_select_elements(void) {
    MPI_Datatype type;
    MPI_Type_vector(3, 2, 5, MPI_INT, &type);
    check_selection(type, 6, (int[]){0, 1, 5, 6, 10, 11});
    MPI_Type_indexed(3, (int[]){2, 0, 1}, (int[]){9, 4, 1}, MPI_INT, &type);
    check_selection(type, 3, (int[]){9, 10, 1});
    MPI_Type_create_subarray(2, (int[]){4, 8}, (int[]){2, 2}, (int[]){1, 3}, MPI_ORDER_C, MPI_INT, &type);
    check_selection(type, 4, (int[]){11, 12, 19, 20});
    MPI_Type_create_subarray(2, (int[]){4, 8}, (int[]){2, 2}, (int[]){1, 3}, MPI_ORDER_FORTRAN, MPI_INT, &type);
    check_selection(type, 4, (int[]){13, 14, 17, 18});
    MPI_Type_create_darray(3, 1, 1, (int[]){15}, (int[]){MPI_DISTRIBUTE_CYCLIC}, (int[]){2}, (int[]){3}, MPI_ORDER_C, MPI_INT, &type);
    check_selection(type, 5, (int[]){2, 3, 8, 9, 14});
}

static void test_struct_padding_is_preserved(void) {
    struct item { double weight; char letter; } out[2] = {{1.5, 'a'}, {2.5, 'b'}}, in[3];
    MPI_Datatype type;
    MPI_Status status;
    MPI_Aint lower, extent;
    int elements, integers, addresses, types, combiner;
    MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, offsetof(struct item, letter)}, (MPI_Datatype[]){MPI_DOUBLE, MPI_CHAR}, &type);
    MPI_Type_get_extent(type = commit_type(type), &lower, &extent);
    MPI_Type_get_envelope(type, &integers, &addresses, &types, &combiner);
    CHECK(lower == 0 && extent == sizeof *in && combiner == MPI_COMBINER_STRUCT && integers == 3 && types == 2);
    memset(in, 7, sizeof in);
    MPI_Sendrecv(out, 2, type, next, 0, in, 3, type, previous, 0, WORLD, &status);
    MPI_Get_elements(&status, type, &elements);
    CHECK(elements == 4 && in[1].weight == 2.5 && in[1].letter == 'b' && (&in[1].letter)[1] == 7 && in[2].letter == 7);
    MPI_Type_free(&type);
}

static void test(void) {
    test_constructors_select_elements();
    test_struct_padding_is_preserved();
}
