//! All ranks append to one linked list concurrently. A rank allocates and attaches each of its
//! nodes, and links it by a compare-and-swap on the tail.
//!
//! `farside run -n 4 target/release/examples/linked_list`

use farside::{Address, Result, Window};

const NODES_PER_RANK: u64 = 200;

/// A node is two words: the link to the next node, and a value.
type Node = [u64; 2];

/// An [`Address`] is too large for one compare-and-swap, so a link packs it into a word, with the
/// rank above the bits that virtual addresses use.
const ADDRESS_BITS: u32 = 48;
const NULL_LINK: u64 = 0;

fn encode_link(node: Address) -> u64 {
    assert_eq!(node.raw() >> ADDRESS_BITS, 0);
    (node.rank() as u64) << ADDRESS_BITS | node.raw()
}

fn decode_link(window: &Window, link: u64) -> Result<Address> {
    window.address_on((link >> ADDRESS_BITS) as usize, link & ((1 << ADDRESS_BITS) - 1))
}

fn main() -> Result<()> {
    let world = farside::init()?;
    let window = world.dynamic_window()?;
    let create_node = |value| -> Result<_> {
        let mut node = world.alloc::<Node>(1)?;
        node[0] = [NULL_LINK, value];
        Ok(window.attach(node)?)
    };

    // A region stays attached until it is dropped. Rank 0's first node is the list's head.
    let mut nodes = vec![create_node(0)?];
    let mut head = [nodes[0].address()];
    world.broadcast(&mut head, 0)?;

    let (epoch, mut tail) = (window.lock_all()?, head[0]);
    for value in 0..NODES_PER_RANK {
        let node = create_node(value)?;
        // A failed compare-and-swap returns the link to the next node, which is nearer to the tail.
        while let next @ 1.. =
            epoch.compare_and_swap(NULL_LINK, encode_link(node.address()), tail)?
        {
            tail = decode_link(&window, next)?;
        }
        tail = node.address();
        nodes.push(node);
    }
    world.barrier()?;

    if world.rank() == 0 {
        let (mut counts, mut node) = (vec![0; world.size()], Node::default());
        epoch.get(&mut node, head[0])?;
        while node[0] != NULL_LINK {
            let address = decode_link(&window, node[0])?;
            epoch.get(&mut node, address)?;
            assert_eq!(node[1], counts[address.rank()], "a rank's nodes are out of order");
            counts[address.rank()] += 1;
        }
        assert_eq!(counts, vec![NODES_PER_RANK; world.size()]);
        println!("the list has {} nodes from {} ranks", counts.iter().sum::<u64>(), world.size());
    }
    epoch.unlock()?;
    // `free` waits for all ranks, so the nodes stay attached until rank 0 has traversed the list.
    window.free()
}
