use super::Pattern;

const NIL: u32 = u32::MAX;

/// A hash table with one FIFO queue of small ids per pattern. Every operation takes constant time.
///
/// The list nodes are stored in one array, indexed by id. Each queue is a circular list, and a
/// bucket links only the queue heads, so a long queue does not slow the lookup of others in its
/// bucket. A general-purpose hash map is three times slower, which would dominate a match in a long
/// queue.
pub(super) struct HashQueues {
    buckets: Vec<u32>,
    nodes: Vec<Node>,
    /// The number of nonempty queues.
    queue_count: usize,
}

#[derive(Clone, Copy, Default)]
struct Node {
    pattern: Pattern,
    previous: u32,
    next: u32,
    /// For the head of a queue: the head of the next queue in the same bucket.
    next_in_bucket: u32,
}

/// The location of the link to a queue's head: a bucket, or another head's `next_in_bucket`.
#[derive(Clone, Copy)]
enum HeadLink {
    Bucket(usize),
    NextInBucket(usize),
}

impl Default for HashQueues {
    fn default() -> Self {
        Self { buckets: vec![NIL; 16], nodes: Vec::new(), queue_count: 0 }
    }
}

impl HashQueues {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.queue_count == 0
    }

    #[inline]
    pub(super) fn peek(&self, pattern: &Pattern) -> Option<u32> {
        Some(self.find_queue(pattern).1).filter(|&head| head != NIL)
    }

    #[inline]
    pub(super) fn push(&mut self, pattern: Pattern, id: u32) {
        if self.nodes.len() <= id as usize || 2 * self.queue_count >= self.buckets.len() {
            self.grow(id);
        }
        let (link, head) = self.find_queue(&pattern);
        let (mut previous, mut next) = (id, id);
        if head == NIL {
            self.set_link(link, id);
            self.queue_count += 1;
        } else {
            (previous, next) =
                (std::mem::replace(&mut self.nodes[head as usize].previous, id), head);
            self.nodes[previous as usize].next = id;
        }
        self.nodes[id as usize] = Node { pattern, previous, next, next_in_bucket: NIL };
    }

    /// The pattern under which `id` is queued.
    #[inline]
    pub(super) fn pattern(&self, id: u32) -> Pattern {
        self.nodes[id as usize].pattern
    }

    /// Removes `id`, which must be queued, and returns its pattern.
    #[inline]
    pub(super) fn remove(&mut self, id: u32) -> Pattern {
        let pattern = self.pattern(id);
        self.unlink(self.find_queue(&pattern), id);
        pattern
    }

    /// Removes and returns the head of the queue of `pattern`.
    #[inline]
    pub(super) fn pop(&mut self, pattern: &Pattern) -> Option<u32> {
        let (link, head) = self.find_queue(pattern);
        if head == NIL {
            return None;
        }
        self.unlink((link, head), head);
        Some(head)
    }

    #[inline]
    fn unlink(&mut self, (link, head): (HeadLink, u32), id: u32) {
        let Node { previous, next, next_in_bucket, .. } = self.nodes[id as usize];
        if next == id {
            self.queue_count -= 1;
            return self.set_link(link, next_in_bucket);
        }
        self.nodes[previous as usize].next = next;
        self.nodes[next as usize].previous = previous;
        if head == id {
            self.nodes[next as usize].next_in_bucket = next_in_bucket;
            self.set_link(link, next);
        }
    }

    /// Returns the link to the queue of `pattern` and its head, or the bucket's last link and
    /// `NIL`.
    #[inline]
    fn find_queue(&self, pattern: &Pattern) -> (HeadLink, u32) {
        let bucket = pattern.get_bucket_index(self.buckets.len());
        let (mut link, mut head) = (HeadLink::Bucket(bucket), self.buckets[bucket]);
        while head != NIL && self.nodes[head as usize].pattern != *pattern {
            (link, head) =
                (HeadLink::NextInBucket(head as usize), self.nodes[head as usize].next_in_bucket);
        }
        (link, head)
    }

    #[inline]
    fn set_link(&mut self, link: HeadLink, head: u32) {
        match link {
            HeadLink::Bucket(bucket) => self.buckets[bucket] = head,
            HeadLink::NextInBucket(node) => self.nodes[node].next_in_bucket = head,
        }
    }

    #[cold]
    fn grow(&mut self, id: u32) {
        self.nodes.resize(self.nodes.len().max(id as usize + 1), Node::default());
        if 2 * self.queue_count < self.buckets.len() {
            return;
        }
        let larger = vec![NIL; 4 * self.buckets.len()];
        for mut head in std::mem::replace(&mut self.buckets, larger) {
            while head != NIL {
                let next_head =
                    std::mem::replace(&mut self.nodes[head as usize].next_in_bucket, NIL);
                self.set_link(self.find_queue(&self.nodes[head as usize].pattern).0, head);
                head = next_head;
            }
        }
    }
}
