//! A five-point stencil on a periodic grid, of which each rank has one square tile.
//!
//! Edges are sent directly from the tile: a row as one block, a column by a strided [`Layout`].
//!
//! `farside run -n 6 target/release/examples/halo`

use farside::{Layout, Op, Result};

const TILE_SIDE: usize = 32;
const STEP_COUNT: usize = 20;

fn main() -> Result<()> {
    let world = farside::init()?;
    let rows = (1..=world.size().isqrt()).rfind(|rows| world.size() % rows == 0).unwrap_or(1);
    let columns = world.size() / rows;
    let (row, column) = (world.rank() / columns, world.rank() % columns);
    let get_neighbor = |row_offset, column_offset| {
        (row + row_offset) % rows * columns + (column + column_offset) % columns
    };

    // North, south, west and east: the neighbor's rank, and the edge's start index and layout.
    let (row_layout, column_layout) = (
        Layout::strided::<u64>(1, TILE_SIDE, TILE_SIDE)?,
        Layout::strided::<u64>(TILE_SIDE, 1, TILE_SIDE)?,
    );
    let edges = [
        (get_neighbor(rows - 1, 0), 0, &row_layout),
        (get_neighbor(1, 0), (TILE_SIDE - 1) * TILE_SIDE, &row_layout),
        (get_neighbor(0, columns - 1), 0, &column_layout),
        (get_neighbor(0, 1), TILE_SIDE - 1, &column_layout),
    ];

    let (height, width) = (rows * TILE_SIDE, columns * TILE_SIDE);
    let extract_tile = |global: &[u64]| {
        create_grid(TILE_SIDE, TILE_SIDE, |y, x| {
            global[(row * TILE_SIDE + y) * width + column * TILE_SIDE + x]
        })
    };
    let mut global = create_grid(height, width, |y, x| (y * width + x) as u64);
    let (mut tile, mut halos) = (extract_tile(&global), [[0; TILE_SIDE]; 4]);

    for _ in 0..STEP_COUNT {
        world.scope(|scope| {
            for (side, (halo, (neighbor, start, layout))) in (0..).zip(halos.iter_mut().zip(edges))
            {
                // One rank may be the neighbor on several sides, so the tag identifies the side.
                scope.irecv(halo, neighbor, side ^ 1)?;
                scope.isend_segments(&tile[start..], layout, neighbor, side)?;
            }
            Ok(())
        })?;
        let ([north, south, west, east], get_cell) = (&halos, |y, x| tile[y * TILE_SIDE + x]);
        tile = create_grid(TILE_SIDE, TILE_SIDE, |y, x| {
            apply_stencil([
                get_cell(y, x),
                if y > 0 { get_cell(y - 1, x) } else { north[x] },
                if y < TILE_SIDE - 1 { get_cell(y + 1, x) } else { south[x] },
                if x > 0 { get_cell(y, x - 1) } else { west[y] },
                if x < TILE_SIDE - 1 { get_cell(y, x + 1) } else { east[y] },
            ])
        });
    }

    // The reference result: the same steps on the global grid, with no messages.
    for _ in 0..STEP_COUNT {
        let get_cell = |y, x| global[y % height * width + x % width];
        let offsets = [(0, 0), (height - 1, 0), (1, 0), (0, width - 1), (0, 1)];
        global = create_grid(height, width, |y, x| {
            apply_stencil(offsets.map(|(dy, dx)| get_cell(y + dy, x + dx)))
        });
    }
    let mut mismatch_count = [u32::from(tile != extract_tile(&global))];
    world.allreduce(&mut mismatch_count, Op::Sum)?;
    assert_eq!(mismatch_count, [0], "tiles differ from the serial result");
    if world.rank() == 0 {
        println!("{STEP_COUNT} steps on {rows} x {columns} tiles match the serial result");
    }
    Ok(())
}

fn create_grid(height: usize, width: usize, cell: impl Fn(usize, usize) -> u64) -> Vec<u64> {
    (0..height * width).map(|index| cell(index / width, index % width)).collect()
}

/// Each cell has a different weight, so that swapped halos change the result.
fn apply_stencil(cells: [u64; 5]) -> u64 {
    cells.into_iter().fold(0, |sum, cell| sum.wrapping_mul(31).wrapping_add(cell))
}
