//! Running the lanes of a launch, one block at a time.
//!
//! Each warp runs as far as it can, to the next barrier, before another starts; within it each lane runs to the next
//! exchange. Data that needed a barrier and had none is then stale or missing in at least one of the orders.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::c_void;
use std::ptr;

use crate::fiber::{self, Stack};
use crate::memory::{Guarded, POISON};

/// Mirrors `SimLane` in host/builtins.hpp.
#[repr(C)]
pub(crate) struct Lane {
    thread: u32,
    block: u32,
    blocks: u32,
    shared: *mut u8,
    exchange: unsafe extern "C" fn(*const u8, i32) -> *const Slot,
    barrier: extern "C" fn(),
    start_copy: unsafe extern "C" fn(*mut u8, *const u8, i32),
    commit_copies: extern "C" fn(),
    await_copies: unsafe extern "C" fn(i32),
}

pub(crate) type Entry = unsafe extern "C" fn(*const Lane, *const c_void);

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Slot([u8; 64]);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Wait {
    /// With the bytes offered, which tells most different exchanges apart.
    Exchange(i32),
    Barrier,
    End,
}

/// Asynchronous copies land as late as they may. `None` closes a group.
type Copies = VecDeque<Option<(*mut u8, [u8; 16])>>;

/// One launch. Lanes and the scheduler reach it through [`RUNNING`], and never run at the same time.
struct Grid {
    lane: Lane,
    entry: Entry,
    arguments: *const c_void,
    warp: usize,
    scheduler: usize,
    tops: Vec<usize>,
    wait: Wait,
    /// Lanes read the last exchange's table while they fill the next one's.
    tables: [[Slot; 64]; 2],
    table: usize,
    copies: Vec<Copies>,
}

thread_local! {
    static RUNNING: Cell<*mut Grid> = const { Cell::new(ptr::null_mut()) };
    static STACKS: RefCell<Vec<Stack>> = const { RefCell::new(Vec::new()) };
}

/// `body` must not switch fibers.
fn with_grid<T>(body: impl FnOnce(&mut Grid) -> T) -> T {
    // SAFETY: only called during `run`, which keeps the grid alive, and no reference outlives `body`.
    body(unsafe { &mut *RUNNING.get() })
}

fn pause(wait: Wait) {
    let (top, scheduler) = with_grid(|grid| {
        grid.wait = wait;
        (&raw mut grid.tops[grid.lane.thread as usize], grid.scheduler)
    });
    // SAFETY: the scheduler is suspended in `resume`.
    unsafe { fiber::switch(top, scheduler) };
}

fn resume(thread: usize) -> Wait {
    let (scheduler, top) = with_grid(|grid| {
        grid.lane.thread = thread as u32;
        (&raw mut grid.scheduler, grid.tops[thread])
    });
    // SAFETY: the lane is new, or suspended in `pause`.
    unsafe { fiber::switch(scheduler, top) };
    with_grid(|grid| grid.wait)
}

extern "C" fn lane_main() -> ! {
    let (entry, lane, arguments) = with_grid(|grid| (grid.entry, &raw const grid.lane, grid.arguments));
    // SAFETY: promised to `run`.
    unsafe { entry(lane, arguments) };
    loop {
        pause(Wait::End);
    }
}

unsafe extern "C" fn exchange(mine: *const u8, bytes: i32) -> *const Slot {
    let table = with_grid(|grid| {
        let table = &mut grid.tables[grid.table];
        // SAFETY: builtins.hpp offers at most a slot's bytes.
        unsafe {
            ptr::copy_nonoverlapping(mine, table[grid.lane.thread as usize % grid.warp].0.as_mut_ptr(), bytes as usize)
        };
        table.as_ptr()
    });
    pause(Wait::Exchange(bytes));
    table
}

extern "C" fn barrier() {
    pause(Wait::Barrier);
}

fn with_copies(body: impl FnOnce(&mut Copies)) {
    with_grid(|grid| body(&mut grid.copies[grid.lane.thread as usize]));
}

unsafe extern "C" fn start_copy(shared: *mut u8, global: *const u8, bytes: i32) {
    let aligned = (shared.addr() | if bytes > 0 { global.addr() } else { 0 }).is_multiple_of(16);
    let mut piece = [if aligned { 0 } else { POISON }; 16];
    // SAFETY: the kernel names 16 bytes of shared memory, and up to 16 of global memory.
    unsafe {
        ptr::copy_nonoverlapping(global, piece.as_mut_ptr(), if aligned { bytes as usize } else { 0 });
        shared.write_bytes(POISON, 16);
    }
    with_copies(|copies| copies.push_back(Some((shared, piece))));
}

extern "C" fn commit_copies() {
    with_copies(|copies| copies.push_back(None));
}

unsafe extern "C" fn await_copies(pending: i32) {
    with_copies(|copies| {
        for _ in pending as usize..copies.iter().filter(|copy| copy.is_none()).count() {
            while let Some(Some((shared, piece))) = copies.pop_front() {
                // SAFETY: as in `start_copy`.
                unsafe { shared.cast::<[u8; 16]>().write(piece) };
            }
        }
    });
}

/// `0..count` forwards, backwards or scrambled.
fn in_order(count: usize, order: u64) -> Vec<usize> {
    let mut places: Vec<usize> = (0..count).collect();
    match order % 3 {
        0 => {}
        1 => places.reverse(),
        _ => places.sort_by_key(|&place| {
            (place as u64 + 1).wrapping_mul(order | 1).rotate_left(23).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        }),
    }
    places
}

/// Runs a warp until all its lanes wait at a barrier or have ended.
fn run_warp(first: usize, lanes: &[usize]) -> Result<Wait, String> {
    loop {
        let wait = resume(first + lanes[0]);
        if let Some(other) = lanes[1..].iter().map(|lane| resume(first + lane)).find(|&other| other != wait) {
            return Err(format!("the lanes of a warp diverged: some reached {wait:?}, and others {other:?}"));
        }
        match wait {
            Wait::Exchange(_) => with_grid(|grid| grid.table ^= 1),
            _ => return Ok(wait),
        }
    }
}

fn run_block(warps: &[usize], lanes: &[usize]) -> Result<(), String> {
    loop {
        let waits = warps.iter().map(|warp| run_warp(warp * lanes.len(), lanes)).collect::<Result<Vec<_>, _>>()?;
        match (waits.contains(&Wait::Barrier), waits.contains(&Wait::End)) {
            (true, true) => return Err("some warps ended while others waited at a barrier".into()),
            (true, false) => {}
            (false, _) => return Ok(()),
        }
    }
}

/// The size of a launch, and the number that chooses its order.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub blocks: usize,
    pub threads: usize,
    pub warp: usize,
    pub shared_bytes: usize,
    pub order: u64,
}

/// # Safety
/// `entry` is a compiled kernel's, and `arguments` are what it expects.
pub(crate) unsafe fn run(entry: Entry, arguments: *const c_void, shape: Shape) -> Result<(), String> {
    let Shape { blocks, threads, warp, order, .. } = shape;
    if !fiber::SUPPORTED {
        return Err("the simulator runs only on x86-64 Linux and macOS".into());
    }
    if threads == 0 || threads > 1024 || threads % warp != 0 {
        return Err(format!("a block of {threads} threads is not up to 1024 in whole warps of {warp}"));
    }
    let shared = Guarded::new(shape.shared_bytes).ok_or("no memory for a block")?;
    let lane = Lane {
        thread: 0,
        block: 0,
        blocks: blocks as u32,
        shared: shared.start(),
        exchange,
        barrier,
        start_copy,
        commit_copies,
        await_copies,
    };
    let (tables, copies) = ([[Slot([0; 64]); 64]; 2], vec![Copies::new(); threads]);
    let mut grid = Grid {
        lane,
        entry,
        arguments,
        warp,
        scheduler: 0,
        tops: Vec::new(),
        wait: Wait::End,
        tables,
        table: 0,
        copies,
    };
    RUNNING.set(&raw mut grid);
    let (warps, lanes) = (in_order(threads / warp, order), in_order(warp, order));
    STACKS.with_borrow_mut(|stacks| {
        stacks.resize_with(threads.max(stacks.len()), Stack::new);
        in_order(blocks, order).into_iter().try_for_each(|block| {
            shared.poison();
            with_grid(|grid| {
                grid.lane.block = block as u32;
                grid.tops = stacks[..threads].iter_mut().map(|stack| stack.start(lane_main)).collect();
                grid.copies.iter_mut().for_each(Copies::clear);
            });
            run_block(&warps, &lanes)?;
            shared.check().map_err(|fault| format!("{fault} of shared memory"))
        })
    })
}
