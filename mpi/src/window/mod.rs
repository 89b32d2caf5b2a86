//! Windows. Each flavor is a dynamic `farside::Window`, or a `SharedWindow`.

pub(crate) mod access;
mod accumulate;
pub(crate) mod epochs;
mod exposure;
mod pool;
mod regions;
mod target;
mod unsync_cell;

use std::sync::OnceLock;

use epochs::{Epochs, Member, rma_sync_error};
use exposure::ExposureEpoch;
use farside::{Address, Buffer, Region, SharedWindow, Span};
use pool::Entry;
use regions::Regions;
use smallvec::SmallVec;
use unsync_cell::UnsyncCell;

use crate::abi::*;
use crate::attribute;
use crate::communicator::check_rank;
use crate::group::Members;
use crate::handler::{ErrorOwner, Handler};
use crate::info::Entries;
use crate::memory::{ALIGNMENT, allocate};
use crate::object::{HasMetadata, ObjectMetadata};
use crate::optional_mutex::OptionalMutex;
use crate::request::call_with_owner;

/// Ranks in a window.
type RankList = SmallVec<usize, 6>;

pub(crate) struct Window {
    epochs: Epochs,
    inner: Inner,
    flavor: Int,
    /// A dynamic window creates them on first use.
    details: OnceLock<Box<Details>>,
}

#[derive(Default)]
struct Details {
    /// The base address, size and displacement unit of each rank. Empty for a dynamic window.
    parts: Vec<[usize; 3]>,
    regions: OptionalMutex<Regions>,
    /// Declared after `regions`, so that it is dropped after the regions that lie in it.
    memory: Option<Buffer<u8>>,
    members: OnceLock<Members>,
    exposure_epoch: UnsyncCell<ExposureEpoch>,
    /// The base, size and displacement unit attributes, which the application reads in place.
    local_part: Option<(usize, Aint, Int)>,
    metadata: ObjectMetadata,
    hints: OnceLock<Entries>,
}

enum Inner {
    Dynamic(farside::Window),
    Shared(Box<SharedWindow<u8>>),
}

handle!(@uncounted Win: Window, WIN_NULL, ERR_WIN, |_| None,
    #[inline]
    fn dereference<'call>(self) -> Option<&'call Window> {
        // SAFETY: `publish` created the handle from an entry of the pool, which is never freed.
        unsafe { &*std::ptr::with_exposed_provenance::<Option<Window>>(self.0) }.as_ref()
    }
);

impl HasMetadata for Win {
    fn metadata<'call>(self) -> Result<&'call ObjectMetadata> {
        Ok(&self.get()?.details().metadata)
    }
}

impl Window {
    /// Builds the window in `entry`, since moving it would add 10% to window creation.
    #[inline(always)]
    fn create(mut entry: Entry, inner: Inner, flavor: Int) -> Entry {
        entry.insert(Self { epochs: Epochs::new(), inner, flavor, details: OnceLock::new() });
        entry
    }

    #[inline(always)]
    fn create_dynamic(comm: Comm, flavor: Int) -> Result<Entry> {
        let (ranks, entry) = (comm.get()?.require_intra()?, Entry::allocate());
        Ok(Self::create(entry, Inner::Dynamic(farside::Window::dynamic(ranks)?), flavor))
    }

    fn details(&self) -> &Details {
        self.details.get_or_init(Box::default)
    }

    fn details_mut(&mut self) -> &mut Details {
        self.details();
        self.details.get_mut().expect("`details` initializes it")
    }

    #[inline]
    fn inner(&self) -> &farside::Window {
        match &self.inner {
            Inner::Dynamic(window) => window,
            Inner::Shared(window) => window,
        }
    }

    fn attach(&self, base: usize, size: usize) -> Result<()> {
        // SAFETY: the standard requires the memory to stay valid until it is detached or the window
        // is freed.
        let region = unsafe {
            self.inner().attach_raw(Span::new(std::ptr::with_exposed_provenance_mut(base), size))
        }?;
        self.details().regions.with_locked(|regions| regions.insert(base, size, region));
        Ok(())
    }

    #[inline]
    fn check_rank(&self, rank: Int) -> Result<usize> {
        check_rank(rank, self.inner().size(), ERR_RANK)
    }

    /// The address `offset` bytes after `displacement` at a target.
    fn resolve_address(
        &self,
        Member { base, displacement_unit: unit, .. }: &Member,
        displacement: Aint,
        offset: isize,
    ) -> Result<Address> {
        let start = displacement
            .checked_mul(*unit as isize)
            .and_then(|bytes| base.raw().checked_add_signed(bytes.checked_add(offset)? as i64));
        let start = start
            .ok_or_else(|| mpi_error(ERR_DISP, format_args!("displacement {displacement} with unit {unit} is outside the address space of rank {}", base.rank())))?;
        Ok(self.inner().address_on(base.rank(), start)?)
    }

    fn list_world_ranks(&self) -> Result<Members> {
        Members::from_world_ranks((0..self.inner().size()).map(|rank| self.inner().job_rank(rank)))
    }

    #[inline(always)]
    fn translate_group(&self, group: Group) -> Result<RankList> {
        let members =
            self.details().members.get_or_init(|| self.list_world_ranks().unwrap_or_default());
        let mut ranks = RankList::new();
        for &member in &group.get()?.0 {
            ranks.push(members.find_rank(member)?);
        }
        Ok(ranks)
    }

    /// The value of a predefined attribute.
    pub(crate) fn get_predefined_attribute(&self, key: Int) -> Option<usize> {
        let (base, size, unit) = self.details().local_part.as_ref().unwrap_or(&(BOTTOM, 0, 1));
        let number: *const Int = match key {
            WIN_BASE => return Some(*base),
            WIN_SIZE => return Some(std::ptr::from_ref(size).expose_provenance()),
            WIN_DISP_UNIT => unit,
            WIN_CREATE_FLAVOR => &self.flavor,
            WIN_MODEL => &WIN_UNIFIED,
            _ => return None,
        };
        Some(number.expose_provenance())
    }

    pub(crate) fn hints(&self) -> &Entries {
        self.details().hints.get_or_init(|| {
            Entries::from_pairs(&[
                ("no_locks", "false"),
                ("accumulate_ordering", "rar,raw,war,waw"),
                ("accumulate_ops", "same_op_no_op"),
                ("mpi_accumulate_granularity", "0"),
                ("same_size", "false"),
                ("same_disp_unit", "false"),
                ("alloc_shared_noncontig", "false"),
            ])
        })
    }

    fn require_dynamic(&self) -> Result<&Self> {
        if self.flavor == WIN_FLAVOR_DYNAMIC {
            Ok(self)
        } else {
            Err(mpi_error(ERR_RMA_FLAVOR, "the call needs a window from MPI_Win_create_dynamic"))
        }
    }
}

impl Entry {
    /// Allgathers `local_part`. If it is an error on any rank, the call fails on all.
    fn exchange_parts(mut self, comm: Comm, local_part: Result<[usize; 3]>) -> Result<Self> {
        let mut parts = vec![[0; 3]; self.window().inner().size()];
        comm.get()?.inner.allgather(&[local_part.clone().unwrap_or_default()], &mut parts)?;
        let [base, size, unit] = local_part?;
        if let Some(rank) = parts.iter().position(|part| part[2] == 0) {
            return Err(mpi_error(
                ERR_OTHER,
                format_args!("rank {rank} failed to create its part of the window"),
            ));
        }
        let details = self.window().details_mut();
        (details.parts, details.local_part) = (parts, Some((base, size as Aint, unit as Int)));
        Ok(self)
    }

    #[inline(always)]
    fn publish(mut self, info: Info, result: Out<Win>) -> Result<()> {
        (info != INFO_NULL).then(|| self.window().hints().update(info)).transpose()?;
        let win = Win(self.into_address());
        Handler::remove(win.0);
        result.write(win)
    }
}

fn check_size_and_unit(size: Aint, unit: impl Number) -> Result<(usize, usize)> {
    Ok((
        size.to_usize(ERR_SIZE)?,
        unit.to_usize(ERR_DISP).ok().filter(|&unit| unit > 0).ok_or_else(|| {
            mpi_error(
                ERR_DISP,
                format_args!("the displacement unit is {}, but must be positive", unit.to_i64()),
            )
        })?,
    ))
}

fn free(variable: Out<Win>) -> Result<()> {
    let win = variable.read()?;
    win.get()?.epochs.close()?;
    if let Some(details) = win.get()?.details.get() {
        if details.exposure_epoch.get().is_some() {
            return Err(rma_sync_error("an epoch from MPI_Win_post is still open"));
        }
        attribute::delete_all(win)?;
    }
    variable.write(WIN_NULL)?;
    // SAFETY: `get` has checked that `win` points to a filled entry, and the application does not
    // use the handle again.
    let mut entry = unsafe { Entry::from_address(win.0) };
    // `entry` outlives the barrier below, so that no new window gets this handle meanwhile.
    let window = entry.take_window();
    let freed = match window.inner {
        Inner::Dynamic(window) => window.free(),
        Inner::Shared(window) => window.free(),
    };
    // Even after a failure, no origin may access the memory once this call returns.
    if let Some(details) = window.details.get() {
        details.regions.with_locked(std::mem::take).detach_all();
    }
    Ok(freed.map(|()| Handler::remove(win.0))?)
}

calls! {
    fn Win_create_dynamic(info: Info, comm: Comm, win: Out<Win>) [comm] { Window::create_dynamic(comm, WIN_FLAVOR_DYNAMIC)?.publish(info, win)? }
    large fn Win_create(base: Out<Void>, size: Aint, unit: D, info: Info, comm: Comm, win: Out<Win>) [comm] {
        let mut entry = Window::create_dynamic(comm, WIN_FLAVOR_CREATE)?;
        let window = entry.window();
        let local_part = check_size_and_unit(size, unit).and_then(|(size, unit)| window.attach(base.address(), size).map(|()| [base.address(), size, unit]));
        entry.exchange_parts(comm, local_part)?.publish(info, win)?
    }
    large fn Win_allocate(size: Aint, unit: D, info: Info, comm: Comm, base: Out<Void>, win: Out<Win>) [comm] {
        let mut entry = Window::create_dynamic(comm, WIN_FLAVOR_ALLOCATE)?;
        let window = entry.window();
        let local_part = check_size_and_unit(size, unit).and_then(|(size, unit)| {
            let (address, memory) = allocate(size, info)?;
            window.details_mut().memory = Some(memory);
            base.write_pointer(address).and(window.attach(address, size)).map(|()| [address, size, unit])
        });
        entry.exchange_parts(comm, local_part)?.publish(info, win)?
    }
    large fn Win_allocate_shared(size: Aint, unit: D, info: Info, comm: Comm, base: Out<Void>, win: Out<Win>) [comm] {
        let hint = info.get_hint(b"alloc_shared_noncontig");
        let is_padded = matches!(&hint, Ok(Some(value)) if value == b"true");
        let len = (size.max(0) as usize).next_multiple_of(if is_padded { ALIGNMENT } else { 1 });
        let shared = SharedWindow::allocate(comm.get()?.require_intra()?, len)?;
        let address = shared.part(shared.rank())?.start().expose_provenance();
        let local_part = hint.and(check_size_and_unit(size, unit)).and_then(|(size, unit)| base.write_pointer(address).map(|()| [address, size, unit]));
        Window::create(Entry::allocate(), Inner::Shared(shared.into()), WIN_FLAVOR_SHARED).exchange_parts(comm, local_part)?.publish(info, win)?
    }
    large fn Win_shared_query(win: Win, rank: Int, size: Out<Aint>, unit: Out<D>, base: Out<Void>) [win] {
        let window = Some(win.get()?).filter(|window| window.flavor != WIN_FLAVOR_DYNAMIC).ok_or_else(|| mpi_error(ERR_RMA_FLAVOR, "the call does not accept a window from MPI_Win_create_dynamic"))?;
        let rank = if rank == PROC_NULL { window.details().parts.iter().position(|part| part[1] > 0).unwrap_or(0) } else { window.check_rank(rank)? };
        let [address, len, step] = window.details().parts[rank];
        let (address, len) = match &window.inner {
            Inner::Shared(shared) if len > 0 => (shared.part(rank)?.start().expose_provenance(), len),
            Inner::Dynamic(dynamic) if dynamic.rank() == rank => (address, len),
            _ => (0, 0),
        };
        size.write(len as Aint).and(unit.write(D::from_checked(step as i64)?)).and(base.write_pointer(address))?
    }
    fn Win_attach(win: Win, base: Out<Void>, size: Aint) [win] { win.get()?.require_dynamic()?.attach(base.address(), size.to_usize(ERR_SIZE)?)? }
    fn Win_detach(win: Win, base: In<Void>) [win] {
        win.get()?.require_dynamic()?.details().regions.with_locked(|regions| regions.remove(base.address()))?.map(Region::detach);
    }
    fn Win_get_group(win: Win, group: Out<Group>) [win] { group.write(win.get()?.list_world_ranks()?.into_handle())? }
    plain fn Win_free(win: Out<Win>) [Int] {
        call_with_owner("MPI_Win_free", |owner| {
            owner.set(win.read()?.owner());
            free(win)
        })
    }
}
