//! Queries of a datatype's size, bounds and contents.

use super::constructors::{TypeContents, create_contents_handle};
use super::predefined::PAIR_TYPES;
use crate::abi::*;

fn get_bounds<A: Number>(
    datatype: Datatype,
    is_true: bool,
    lower: Out<A>,
    extent: Out<A>,
) -> Result<()> {
    let datatype = datatype.get()?;
    let values = if is_true {
        [datatype.true_lower, datatype.layout.extent() as isize]
    } else {
        [datatype.lower, datatype.extent]
    };
    lower
        .write(A::from_or_undefined(values[0] as i64))
        .and(extent.write(A::from_or_undefined(values[1] as i64)))
}

/// Fails if `large` is `None` and the type was created with large counts.
fn get_envelope<N: Number>(
    datatype: Datatype,
    [integers, addresses, types]: [Out<N>; 3],
    large: Option<Out<N>>,
    combiner: Out<Int>,
) -> Result<()> {
    let named = TypeContents { combiner: COMBINER_NAMED, ..TypeContents::default() };
    let contents = datatype.get()?.contents.as_ref().unwrap_or(&named);
    let write = |output: Out<N>, len: usize| output.write(N::from_checked(len as i64)?);
    write(integers, contents.integers.len())
        .and(write(addresses, contents.addresses.len()))
        .and(write(types, contents.types.len()))?;
    match large {
        None if !contents.large_counts.is_empty() => {
            Err(mpi_error(ERR_TYPE, "the datatype has large counts; use MPI_Type_get_envelope_c"))
        }
        _ => large
            .map_or(Ok(()), |output| write(output, contents.large_counts.len()))
            .and(combiner.write(contents.combiner)),
    }
}

fn get_contents(
    datatype: Datatype,
    capacities: [i64; 4],
    (integers, addresses, large, types): (Out<Int>, Out<Aint>, Out<Count>, Out<Datatype>),
) -> Result<()> {
    let contents = datatype
        .get()?
        .contents
        .as_ref()
        .ok_or_else(|| mpi_error(ERR_TYPE, "a predefined type has no contents"))?;
    let lens = [
        contents.integers.len(),
        contents.addresses.len(),
        contents.large_counts.len(),
        contents.types.len(),
    ];
    if lens.iter().zip(capacities).any(|(&len, capacity)| len as i64 > capacity) {
        return Err(mpi_error(
            ERR_ARG,
            format_args!(
                "the arrays for integers, addresses, large counts and datatypes need lengths {lens:?}, but have {capacities:?}"
            ),
        ));
    }
    integers.write_all(contents.integers.iter().map(|&value| value as Int))?;
    addresses
        .write_all(contents.addresses.iter().map(|&value| value as Aint))
        .and(large.write_all(contents.large_counts.clone()))?;
    types.write_all(contents.types.iter().map(create_contents_handle).collect::<Result<Vec<_>>>()?)
}

calls! {
    large fn Type_size(datatype: Datatype, size: Out<N>) [] { size.write(N::from_or_undefined(datatype.get()?.size as i64))? }
    fn Type_size_x(datatype: Datatype, size: Out<Count>) [] { size.write(datatype.get()?.size as Count)? }
    large fn Type_get_extent(datatype: Datatype, lower: Out<A>, extent: Out<A>) [] { get_bounds(datatype, false, lower, extent)? }
    fn Type_get_extent_x(datatype: Datatype, lower: Out<Count>, extent: Out<Count>) [] { get_bounds(datatype, false, lower, extent)? }
    large fn Type_get_true_extent(datatype: Datatype, lower: Out<A>, extent: Out<A>) [] { get_bounds(datatype, true, lower, extent)? }
    fn Type_get_true_extent_x(datatype: Datatype, lower: Out<Count>, extent: Out<Count>) [] { get_bounds(datatype, true, lower, extent)? }
    fn Type_get_envelope(datatype: Datatype, integers: Out<Int>, addresses: Out<Int>, types: Out<Int>, combiner: Out<Int>) [] {
        get_envelope(datatype, [integers, addresses, types], None, combiner)?
    }
    fn Type_get_envelope_c(datatype: Datatype, integers: Out<Count>, addresses: Out<Count>, large: Out<Count>, types: Out<Count>, combiner: Out<Int>) [] {
        get_envelope(datatype, [integers, addresses, types], Some(large), combiner)?
    }
    fn Type_get_contents(
        datatype: Datatype, max_integers: Int, max_addresses: Int, max_types: Int, integers: Out<Int>, addresses: Out<Aint>, types: Out<Datatype>,
    ) [] {
        get_contents(datatype, [max_integers, max_addresses, 0, max_types].map(i64::from), (integers, addresses, Out::from_mut(&mut 0), types))?
    }
    fn Type_get_contents_c(
        datatype: Datatype, max_integers: Count, max_addresses: Count, max_large: Count, max_types: Count,
        integers: Out<Int>, addresses: Out<Aint>, large: Out<Count>, types: Out<Datatype>,
    ) [] {
        get_contents(datatype, [max_integers, max_addresses, max_large, max_types], (integers, addresses, large, types))?
    }
    fn Type_get_value_index(value: Datatype, index: Datatype, pair: Out<Datatype>) [] {
        pair.write(PAIR_TYPES.iter().find(|entry| (entry.2, entry.3) == (value, index)).map_or(DATATYPE_NULL, |entry| entry.0))?
    }
    fn Type_match_size(class: Int, size: Int, result: Out<Datatype>) [] {
        let candidates: &[Datatype] = match class {
            TYPECLASS_INTEGER => &[INTEGER1, INTEGER2, INTEGER4, INTEGER8, INTEGER16],
            TYPECLASS_REAL => &[REAL2, REAL4, REAL8, REAL16],
            TYPECLASS_COMPLEX => &[COMPLEX4, COMPLEX8, COMPLEX16, COMPLEX32],
            _ => &[],
        };
        let found = candidates.iter().find(|handle| handle.get().is_ok_and(|datatype| datatype.size == size as usize));
        result.write(*found.ok_or_else(|| mpi_error(ERR_ARG, format_args!("no datatype of type class {class} has size {size}")))?)?
    }
}
