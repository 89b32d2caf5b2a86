//! Compares layouts with a naive model: the list of the offsets of all their bytes.

use std::collections::VecDeque;

use fastrand::Rng;

use super::*;
use crate::{ErrorKind, Span};

const MAX_MODEL_LEN: usize = 6000;

#[derive(Clone)]
struct Model {
    layout: Layout,
    offsets: Vec<usize>,
}

fn expand_runs(runs: impl IntoIterator<Item = Run>) -> Vec<usize> {
    let mut offsets = Vec::new();
    for Run { offset, len, count, stride } in runs {
        for start in (0..count).map(|index| offset + index * stride) {
            offsets.extend(start..start + len);
        }
    }
    offsets
}

/// Mostly small counts, with some above the limits for expanding, grouping and tiling.
fn generate_count(rng: &mut Rng) -> usize {
    let limit = [3, 3, 5, 5, 20, 150][rng.usize(..6)];
    rng.usize(..=limit).max(rng.usize(..2))
}

fn generate_leaf(rng: &mut Rng) -> Model {
    let uniform_len = [1, 2, 3, 4, 6, 8, 12, 16, 24, 40, 70][rng.usize(..11)];
    let (is_uniform, has_strides) = (rng.bool(), rng.bool());
    let runs: Vec<_> = (0..generate_count(rng).min(20))
        .map(|_| Run {
            offset: rng.usize(..100),
            len: if is_uniform { uniform_len } else { rng.usize(..20) },
            count: if has_strides { rng.usize(..12) } else { 1 },
            stride: rng.usize(..40),
        })
        .collect();
    Model { offsets: expand_runs(runs.clone()), layout: Layout::from_runs(runs).unwrap() }
}

fn generate_model(rng: &mut Rng, depth: usize) -> Model {
    if depth == 0 {
        return generate_leaf(rng);
    }
    let generate_child = |_| {
        let child_depth = rng.usize(..depth);
        generate_model(rng, child_depth)
    };
    let children = [(); 2].map(generate_child);
    let (mut parts, mut offsets) = (Vec::new(), Vec::new());
    for _ in 0..[1, 1, 2, 5][rng.usize(..4)] {
        let Model { layout, offsets: child_offsets } = &children[rng.usize(..2)];
        let capacity = MAX_MODEL_LEN.saturating_sub(offsets.len()) / layout.len().max(1);
        let count = generate_count(rng).min(capacity);
        // Dense and continued strides exercise the merging of nodes.
        let continued = layout.runs(0..layout.len()).next().map_or(0, |run| run.count * run.stride);
        let distances = [layout.extent(), layout.extent() + 3, continued, rng.usize(..30)];
        let distance = distances[rng.usize(..4)];
        let start = [0, offsets.last().map_or(0, |last| last + 1), rng.usize(..50)][rng.usize(..3)];
        let (offset, stride) = match rng.usize(..3) {
            0 => (start + count.saturating_sub(1) * distance, -distance.cast_signed()),
            _ => (start, distance.cast_signed()),
        };
        for index in 0..count.cast_signed() {
            let base = offset.strict_add_signed(index * stride);
            offsets.extend(child_offsets.iter().map(|offset| base + offset));
        }
        parts.push(LayoutPart { layout, offset, count, stride });
    }
    Model { layout: Layout::from_parts(parts).unwrap(), offsets }
}

fn generate_range(rng: &mut Rng, len: usize) -> Range<usize> {
    let end = if rng.bool() { len } else { rng.usize(..=len) };
    (if rng.bool() { 0 } else { rng.usize(..=end) })..end
}

fn generate_bytes(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

fn for_each_model(mut check: impl FnMut(&mut Rng, &Model, u64)) {
    for seed in 0..600 {
        let mut rng = Rng::with_seed(seed);
        let model = generate_model(&mut rng, seed as usize % 6);
        check(&mut rng, &model, seed);
    }
}

#[test]
fn queries_and_runs_match_the_model() {
    for_each_model(|rng, Model { layout, offsets }, seed| {
        assert_eq!(layout.len(), offsets.len(), "seed {seed}");
        assert_eq!(layout.extent(), offsets.iter().max().map_or(0, |max| max + 1), "seed {seed}");
        let is_contiguous = offsets.array_windows().all(|&[left, right]| left + 1 == right);
        assert_eq!(layout.segment_count() <= 1, is_contiguous, "seed {seed}");
        let segments = Segments::new(Span::new(std::ptr::null_mut(), usize::MAX), layout).unwrap();
        for width in [2, 3, 4, 8] {
            let is_whole = layout.runs(0..usize::MAX).all(|run| run.len % width == 0);
            assert_eq!(segments.has_whole_elements(width), is_whole, "seed {seed}, width {width}");
        }
        let range = generate_range(rng, offsets.len());
        assert_eq!(expand_runs(layout.runs(range.clone())), offsets[range], "seed {seed}");
        assert_eq!(layout.runs(offsets.len()..usize::MAX).count(), 0, "seed {seed}");
    });
}

#[test]
fn slices_and_concatenations_match_the_model() {
    for_each_model(|rng, Model { layout, offsets }, seed| {
        let memory = Span::new(std::ptr::null_mut(), layout.extent());
        let segments = Segments::new(memory, layout).unwrap();
        let ranges = [(); 2].map(|()| generate_range(rng, offsets.len()));
        let slices = ranges.clone().map(|range| segments.slice(range));
        let joined = Segments::concat(slices.iter()).unwrap();
        let mut addresses = expand_runs(joined.runs(0..usize::MAX));
        addresses.iter_mut().for_each(|offset| *offset += joined.memory().start().addr());
        assert_eq!(addresses, ranges.map(|range| &offsets[range]).concat(), "seed {seed}");
    });
}

#[test]
fn gather_and_scatter_match_the_model() {
    for_each_model(|rng, Model { layout, offsets }, seed| {
        let range = generate_range(rng, offsets.len());
        let mut memory = generate_bytes(rng, layout.extent());
        let (mut gathered, scattered) = (vec![0; range.len()], generate_bytes(rng, range.len()));
        let (mut expected_memory, mut expected_gathered) = (memory.clone(), Vec::new());
        for (&offset, &byte) in offsets[range.clone()].iter().zip(&scattered) {
            expected_gathered.push(memory[offset]);
            expected_memory[offset] = byte;
        }
        let segments = Segments::new(Span::of_mut(&mut memory), layout).unwrap();
        // SAFETY: `range` lies within `segments`, and the three vectors are distinct.
        unsafe {
            segments.gather(range.start, Span::of_mut(&mut gathered));
            segments.scatter(range.start, Span::of(&scattered));
        }
        assert!(gathered == expected_gathered, "gather, seed {seed}");
        assert!(memory == expected_memory, "scatter, seed {seed}");
    });
}

#[test]
fn copies_between_two_layouts_match_the_model() {
    for_each_model(|rng, source, seed| {
        let destination = generate_model(rng, 2);
        let range = generate_range(rng, source.offsets.len().min(destination.offsets.len()));
        let data = generate_bytes(rng, source.layout.extent());
        let [mut expected, mut copied, mut zipped] =
            [(); 3].map(|()| vec![0; destination.layout.extent()]);
        for index in range.clone() {
            expected[destination.offsets[index]] = data[source.offsets[index]];
        }
        let source_segments = Segments::new(Span::of(&data), &source.layout).unwrap();
        let select =
            |buffer| Segments::new(Span::of_mut::<u8>(buffer), &destination.layout).unwrap();
        // SAFETY: `range` lies within both layouts, and the three vectors are distinct.
        unsafe {
            source_segments.copy_to(&select(&mut copied), range.clone());
            source_segments.zip(&select(&mut zipped), range, |pairs| pairs.copy());
        }
        assert!(copied == expected, "copy_to, seed {seed}");
        assert!(zipped == expected, "zip, seed {seed}");
    });
}

/// Fields of 4 and 8 bytes in a struct of 24.
fn create_struct_layout() -> Layout {
    Layout::segments::<u8>([0..4, 8..16]).unwrap()
}

#[test]
fn cost_does_not_depend_on_the_length() {
    let row = create_struct_layout().repeat::<u8>(1 << 20, 24).unwrap();
    let offset = ((1 << 20) - 1) << 25;
    let part = LayoutPart { layout: &row, offset, count: 1 << 20, stride: -(1 << 25) };
    let layout = Layout::from_parts([part, part]).unwrap();
    assert_eq!((layout.len(), layout.segment_count()), (24 << 40, 4 << 40));
    let slice = layout.slice(5..layout.len() - 3);
    assert_eq!(slice.len(), layout.len() - 8);
    assert_eq!(expand_runs(slice.runs(0..1)), [offset + 9]);
    let last_struct = (24 << 20) - 24;
    let tail = slice.runs(slice.len() - 6..slice.len());
    assert!(tail.eq([Run::single(last_struct + 3, 1), Run::single(last_struct + 8, 5)]));
}

#[test]
fn shared_subtrees_are_not_expanded() {
    let (mut layout, byte) = (create_struct_layout(), Layout::strided::<u8>(1, 1, 0).unwrap());
    for _ in 0..50 {
        let extent = layout.extent();
        let parts = [(&layout, 0), (&byte, extent + 1), (&layout, extent + 3)];
        let create_part = |(layout, offset)| LayoutPart { layout, offset, count: 1, stride: 0 };
        layout = Layout::from_parts(parts.map(create_part)).unwrap();
    }
    assert_eq!((layout.len(), layout.extent()), ((13 << 50) - 1, (19 << 50) - 3));
    assert!(layout.runs(layout.len() - 8..layout.len()).eq([Run::single(layout.extent() - 8, 8)]));
}

#[test]
fn nested_structs_stay_shallow() {
    let byte = Layout::strided::<u8>(1, 1, 0).unwrap();
    let vector = Layout::strided::<u8>(9, 1, 2).unwrap();
    // Each level adds copies of `sibling` before and after the previous level.
    for (level_count, sibling, before_count, after_count) in
        [(5000, &byte, 0, 1), (5000, &byte, 1, 0), (1000, &vector, 1, 1), (100, &vector, 0, 40)]
    {
        let sibling_offsets = expand_runs(sibling.runs(0..sibling.len()));
        let (mut layout, mut expected) = (byte.clone(), VecDeque::from([0]));
        for level in 0..level_count {
            // Each level also shifts the previous one by 1. `expected` is relative to the total.
            let shift = level + 1;
            let mut parts = VecDeque::from([(&layout, 1)]);
            for index in 0..before_count + after_count {
                let start = 50 * level + index * index;
                let offsets = sibling_offsets.iter().map(|offset| start + offset);
                if index < before_count {
                    parts.push_front((sibling, start + shift));
                    offsets.rev().for_each(|offset| expected.push_front(offset));
                } else {
                    parts.push_back((sibling, start + shift));
                    expected.extend(offsets);
                }
            }
            let create_part = |(layout, offset)| LayoutPart { layout, offset, count: 1, stride: 0 };
            layout = Layout::from_parts(parts.into_iter().map(create_part)).unwrap();
        }
        let depth = layout.0.summary.depth;
        assert!(depth <= 10, "depth {depth} after {level_count} levels");
        let expected: Vec<_> = expected.iter().map(|offset| offset + level_count).collect();
        let range = layout.len() / 3..layout.len() - 1;
        assert!(expand_runs(layout.runs(0..usize::MAX)) == expected);
        assert!(expand_runs(layout.slice(range.clone()).runs(0..usize::MAX)) == expected[range]);
    }
}

#[test]
fn regular_layouts_collapse_to_one_run() {
    let expected = Run { offset: 0, len: 8, count: 60, stride: 32 };
    for layout in [
        Layout::strided::<u64>(60, 1, 4),
        Layout::strided::<u64>(6, 1, 4).unwrap().repeat::<u64>(10, 24),
        Layout::strided::<u8>(8, 1, 1).unwrap().repeat::<u64>(60, 4),
        Layout::segments::<u64>((0..60).map(|index| 4 * index..4 * index + 1)),
    ] {
        assert_eq!(layout.unwrap().runs(0..480).collect::<Vec<_>>(), [expected]);
    }
}

#[test]
fn invalid_layouts_are_rejected() {
    let huge = Layout::strided::<u8>(2, 1, usize::MAX / 2).unwrap();
    let layout = &create_struct_layout();
    let half = LayoutPart { layout, offset: 0, count: usize::MAX / 20, stride: 0 };
    assert!(Layout::from_parts([half]).is_ok());
    for result in [
        Layout::strided::<u64>(1, usize::MAX, 1),
        Layout::strided::<u8>(usize::MAX, 2, 0),
        Layout::strided::<u8>(2, 1, usize::MAX),
        Layout::segments::<u8>([Range { start: 5, end: 3 }]),
        huge.repeat::<u8>(3, usize::MAX / 2),
        Layout::from_parts([half, half]),
        Layout::from_parts([LayoutPart { layout, offset: 47, count: 3, stride: -24 }]),
        Layout::from_parts([LayoutPart { layout, offset: usize::MAX - 15, count: 1, stride: 0 }]),
    ] {
        assert_eq!(result.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert!(Segments::new(Span::of(&[0u8; 64]), &huge).is_err());
}
