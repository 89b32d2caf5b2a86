//! Constructors of derived datatypes. Each datatype records its constructor's arguments.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::type_map::create_overflow_error;
use super::{Part, Type, TypeMap};
use crate::abi::*;
use crate::attribute;

/// A constructor's arguments, as `MPI_Type_get_contents_c` returns them.
#[derive(Clone, Default)]
pub(super) struct TypeContents {
    pub(super) combiner: Int,
    pub(super) integers: Vec<i64>,
    pub(super) addresses: Vec<i64>,
    pub(super) large_counts: Vec<i64>,
    pub(super) types: Vec<Arc<Type>>,
}

/// A C integer type, for which `TypeContents` has a separate list.
trait ContentsArgument: Number {
    fn select_list(contents: &mut TypeContents) -> &mut Vec<i64>;
}

macro_rules! contents_arguments {
    ($($type:ty: $list:ident),*) => {$(
        impl ContentsArgument for $type {
            fn select_list(contents: &mut TypeContents) -> &mut Vec<i64> {
                &mut contents.$list
            }
        }
    )*};
}

contents_arguments!(Int: integers, Aint: addresses, Count: large_counts);

/// The `record_` methods store an argument and return it. They must be called in the order of the
/// standard's table for `MPI_Type_get_contents`.
impl TypeContents {
    fn new(combiner: Int) -> Self {
        Self { combiner, ..Self::default() }
    }

    fn record_number<T: ContentsArgument>(&mut self, number: T) -> i64 {
        T::select_list(self).push(number.to_i64());
        number.to_i64()
    }

    fn record_count(&mut self, count: impl ContentsArgument) -> Result<usize> {
        self.record_number(count).to_usize(ERR_COUNT)
    }

    fn record_numbers<T: ContentsArgument>(
        &mut self,
        numbers: In<T>,
        len: usize,
    ) -> Result<Vec<i64>> {
        numbers.read_integers(len).inspect(|numbers| T::select_list(self).extend(numbers))
    }

    fn record_type(&mut self, datatype: Datatype) -> Result<Arc<Type>> {
        datatype.clone_arc().inspect(|part| self.types.push(Arc::clone(part)))
    }

    fn publish(self, mut datatype: Type, result: Out<Datatype>) -> Result<()> {
        datatype.contents = Some(self);
        result.write(Datatype::new(datatype))
    }
}

/// Converts a distance in extents of `datatype` to bytes.
fn scale_by_extent(count: i64, datatype: &Type) -> Result<isize> {
    let extent = datatype.extent;
    (count as isize)
        .checked_mul(extent)
        .ok_or_else(|| create_overflow_error(format_args!("{count} times the extent {extent}")))
}

fn create_block(displacement: isize, count: usize, datatype: &Arc<Type>) -> Result<Type> {
    Type::from_parts(&[Part::block(displacement, count, datatype)])
}

fn create_resized(datatype: &Arc<Type>, lower: isize, extent: isize) -> Result<Type> {
    Type::from_parts_with(&[Part::block(0, 1, datatype)], |type_map| type_map.resize(lower, extent))
}

fn create_vector(
    combiner: Int,
    count: impl ContentsArgument,
    len: impl ContentsArgument,
    stride: impl ContentsArgument,
    old: Datatype,
    result: Out<Datatype>,
) -> Result<()> {
    let mut contents = TypeContents::new(combiner);
    let (count, len, stride, old) = (
        contents.record_count(count)?,
        contents.record_number(len),
        contents.record_number(stride),
        contents.record_type(old)?,
    );
    let stride =
        if combiner == COMBINER_VECTOR { scale_by_extent(stride, &old)? } else { stride as isize };
    let datatype = &Arc::new(create_block(0, len.to_usize(ERR_ARG)?, &old)?);
    contents
        .publish(Type::from_parts(&[Part { displacement: 0, count, stride, datatype }])?, result)
}

/// `lens` is `Ok` with a length for each block, or `Err` with one length for all.
fn create_indexed<N: ContentsArgument>(
    combiner: Int,
    count: N,
    lens: std::result::Result<In<N>, N>,
    displacements: In<impl ContentsArgument>,
    old: Datatype,
    result: Out<Datatype>,
) -> Result<()> {
    let mut contents = TypeContents::new(combiner);
    let count = contents.record_count(count)?;
    let lens = match lens {
        Ok(each) => contents.record_numbers(each, count)?,
        Err(all) => vec![contents.record_number(all); count],
    };
    let (displacements, old) =
        (contents.record_numbers(displacements, count)?, contents.record_type(old)?);
    let is_scaled = matches!(combiner, COMBINER_INDEXED | COMBINER_INDEXED_BLOCK);
    let create_part = |(start, len): (i64, i64)| {
        let displacement = if is_scaled { scale_by_extent(start, &old)? } else { start as isize };
        Ok(Part::block(displacement, len.to_usize(ERR_ARG)?, &old))
    };
    let parts = displacements.into_iter().zip(lens).map(create_part).collect::<Result<Vec<_>>>()?;
    // A type with no blocks still has the element type of `old`, for reductions.
    let datatype = if count == 0 { create_block(0, 0, &old) } else { Type::from_parts(&parts) }?;
    contents.publish(datatype, result)
}

/// Creates a part of a multidimensional array. `select(dimension, size, element)` returns the part
/// of one row of `size` elements.
fn create_array(
    sizes: &[i64],
    order: Int,
    old: Arc<Type>,
    select: impl Fn(usize, usize, &Arc<Type>) -> Result<Type>,
) -> Result<Type> {
    let mut dimensions: Vec<_> = (0..sizes.len()).collect();
    match order {
        ORDER_FORTRAN => {}
        ORDER_C => dimensions.reverse(),
        _ => return Err(mpi_error(ERR_ARG, format_args!("{order} is not a valid array order"))),
    }
    let create_row = |element: Arc<Type>, dimension: usize| {
        let selection = Arc::new(select(dimension, sizes[dimension].to_usize(ERR_ARG)?, &element)?);
        create_resized(&selection, 0, scale_by_extent(sizes[dimension], &element)?).map(Arc::new)
    };
    create_block(0, 1, &dimensions.into_iter().try_fold(old, create_row)?)
}

/// Creates the part that `process` owns of a row of `size` elements, which is distributed
/// cyclically over `process_count` processes in blocks of `block_len`.
fn create_block_cyclic(
    size: usize,
    block_len: usize,
    (process, process_count): (usize, usize),
    element: &Arc<Type>,
) -> Result<Type> {
    // `block_len` is an `int`, or `size / process_count` rounded up, so no product overflows.
    let (first, period) = (process * block_len, process_count * block_len);
    let count = size.checked_sub(first + block_len).map_or(0, |remaining| remaining / period + 1);
    let tail = first + count * period;
    // Only distances that lie inside the row are used.
    let to_bytes = |index: usize| scale_by_extent(index.min(size) as i64, element);
    let datatype = &Arc::new(create_block(0, block_len.min(size), element)?);
    Type::from_parts(&[
        Part { displacement: to_bytes(first)?, count, stride: to_bytes(period)?, datatype },
        Part::block(to_bytes(tail)?, size.saturating_sub(tail), element),
    ])
}

/// Creates a handle for `MPI_Type_get_contents`, whose derived results the application frees.
pub(super) fn create_contents_handle(part: &Arc<Type>) -> Result<Datatype> {
    let Some(contents) = &part.contents else {
        return Ok(part.signature.basic().expect("a type without contents is predefined").handle);
    };
    let mut copy = create_block(0, 1, part)?;
    (copy.contents, copy.is_committed) =
        (Some(contents.clone()), part.is_committed.load(Relaxed).into());
    Ok(Datatype::new(copy))
}

calls! {
    large fn Type_contiguous(count: N, old: Datatype, result: Out<Datatype>) [] {
        let mut contents = TypeContents::new(COMBINER_CONTIGUOUS);
        let datatype = create_block(0, contents.record_count(count)?, &contents.record_type(old)?)?;
        contents.publish(datatype, result)?
    }
    large fn Type_vector(count: N, len: N, stride: N, old: Datatype, result: Out<Datatype>) [] {
        create_vector(COMBINER_VECTOR, count, len, stride, old, result)?
    }
    large fn Type_create_hvector(count: N, len: N, stride: A, old: Datatype, result: Out<Datatype>) [] {
        create_vector(COMBINER_HVECTOR, count, len, stride, old, result)?
    }
    large fn Type_indexed(count: N, lens: In<N>, displacements: In<N>, old: Datatype, result: Out<Datatype>) [] {
        create_indexed(COMBINER_INDEXED, count, Ok(lens), displacements, old, result)?
    }
    large fn Type_create_hindexed(count: N, lens: In<N>, displacements: In<A>, old: Datatype, result: Out<Datatype>) [] {
        create_indexed(COMBINER_HINDEXED, count, Ok(lens), displacements, old, result)?
    }
    large fn Type_create_indexed_block(count: N, len: N, displacements: In<N>, old: Datatype, result: Out<Datatype>) [] {
        create_indexed(COMBINER_INDEXED_BLOCK, count, Err(len), displacements, old, result)?
    }
    large fn Type_create_hindexed_block(count: N, len: N, displacements: In<A>, old: Datatype, result: Out<Datatype>) [] {
        create_indexed(COMBINER_HINDEXED_BLOCK, count, Err(len), displacements, old, result)?
    }
    large fn Type_create_struct(count: N, lens: In<N>, displacements: In<A>, types: In<Datatype>, result: Out<Datatype>) [] {
        let mut contents = TypeContents::new(COMBINER_STRUCT);
        let count = contents.record_count(count)?;
        let (lens, displacements, types) = (contents.record_numbers(lens, count)?, contents.record_numbers(displacements, count)?, types.as_slice(count)?);
        let types = types.iter().map(|&datatype| contents.record_type(datatype)).collect::<Result<Vec<_>>>()?;
        let parts = (0..count).map(|index| Ok(Part::block(displacements[index] as isize, lens[index].to_usize(ERR_ARG)?, &types[index])));
        let datatype = Type::from_parts_with(&parts.collect::<Result<Vec<_>>>()?, TypeMap::pad_extent)?;
        contents.publish(datatype, result)?
    }
    large fn Type_create_subarray(dimensions: Int, sizes: In<N>, lens: In<N>, displacements: In<N>, order: Int, old: Datatype, result: Out<Datatype>) [] {
        let mut contents = TypeContents::new(COMBINER_SUBARRAY);
        let count = contents.record_count(dimensions)?;
        let (sizes, lens, displacements) = (contents.record_numbers(sizes, count)?, contents.record_numbers(lens, count)?, contents.record_numbers(displacements, count)?);
        let datatype = create_array(&sizes, contents.record_number(order) as Int, contents.record_type(old)?, |dimension, size, element| {
            match (displacements[dimension], lens[dimension]) {
                (start @ 0.., len @ 0..) if len <= size as i64 - start => create_block(scale_by_extent(start, element)?, len as usize, element),
                (start, len) => Err(mpi_error(ERR_ARG, format_args!("start {start} and subsize {len} do not fit size {size} in dimension {dimension}"))),
            }
        })?;
        contents.publish(datatype, result)?
    }
    large fn Type_create_darray(
        size: Int, rank: Int, dimensions: Int, sizes: In<N>, distributions: In<Int>, arguments: In<Int>, grid: In<Int>,
        order: Int, old: Datatype, result: Out<Datatype>,
    ) [] {
        let mut contents = TypeContents::new(COMBINER_DARRAY);
        let (size, rank, count) = (contents.record_number(size), contents.record_number(rank), contents.record_count(dimensions)?);
        let (sizes, distributions) = (contents.record_numbers(sizes, count)?, contents.record_numbers(distributions, count)?);
        let (arguments, grid) = (contents.record_numbers(arguments, count)?, contents.record_numbers(grid, count)?);
        if grid.iter().any(|&len| len < 1) || grid.iter().fold(1i64, |product, &len| product.saturating_mul(len)) != size || !(0..size).contains(&rank) {
            Err(mpi_error(ERR_ARG, format_args!("process grid {grid:?} does not match size {size} and rank {rank}")))?
        }
        let datatype = create_array(&sizes, contents.record_number(order) as Int, contents.record_type(old)?, |dimension, size, element| {
            let process_count = grid[dimension] as usize;
            let block_len = match (distributions[dimension] as Int, arguments[dimension] as Int) {
                (DISTRIBUTE_NONE, _) => return create_block(0, size, element),
                (DISTRIBUTE_BLOCK, DISTRIBUTE_DFLT_DARG) => size.div_ceil(process_count).max(1),
                (DISTRIBUTE_CYCLIC, DISTRIBUTE_DFLT_DARG) => 1,
                (DISTRIBUTE_BLOCK | DISTRIBUTE_CYCLIC, len @ 1..) => len as usize,
                (distribution, argument) => {
                    return Err(mpi_error(ERR_ARG, format_args!("distribution {distribution} with argument {argument} in dimension {dimension} is invalid")));
                }
            };
            let process = (rank / grid[dimension + 1..].iter().product::<i64>()) as usize % process_count;
            create_block_cyclic(size, block_len, (process, process_count), element)
        })?;
        contents.publish(datatype, result)?
    }
    large fn Type_create_resized(old: Datatype, lower: A, extent: A, result: Out<Datatype>) [] {
        let mut contents = TypeContents::new(COMBINER_RESIZED);
        let datatype = create_resized(&contents.record_type(old)?, contents.record_number(lower) as isize, contents.record_number(extent) as isize)?;
        contents.publish(datatype, result)?
    }
    fn Type_dup(old: Datatype, result: Out<Datatype>) [] {
        let mut contents = TypeContents::new(COMBINER_DUP);
        let mut copy = create_block(0, 1, &contents.record_type(old)?)?;
        (copy.contents, copy.is_committed, copy.metadata.attributes) = (Some(contents), old.get_committed().is_ok().into(), attribute::copy_all(old)?);
        result.write(Datatype::new(copy))?
    }
    fn Type_commit(datatype: Out<Datatype>) [] { datatype.read()?.get()?.is_committed.store(true, Relaxed) }
    fn Type_free(datatype: Out<Datatype>) [] { Datatype::free_with(datatype, attribute::delete_all)? }
}
