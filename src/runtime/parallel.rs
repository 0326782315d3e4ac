//! Work outside a run, such as on several pictures at once. ORT lends its threads only to kernels, so each call brings its own.

use std::cell::Cell;
use std::thread;

use parking_lot::Mutex;

use crate::Result;
use crate::cpu::available_threads;
use crate::error::guard;

/// More would take longer to start than they save.
const MOST_THREADS: usize = 16;

thread_local! {
    /// Work that is shared out already starts no more threads.
    static IS_SHARING: Cell<bool> = const { Cell::new(false) };
}

/// The results, in order. An item whose task fails or panics leaves the others to go on.
pub fn map<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    task: impl Fn(T) -> Result<R> + Sync,
) -> Vec<Result<R>> {
    let items: Vec<_> = items.into_iter().collect();
    let threads = items.len().min(available_threads()).min(MOST_THREADS);
    if threads <= 1 || IS_SHARING.get() {
        return items.into_iter().map(|item| guard(|| task(item))).collect();
    }
    let (queue, results) = (Mutex::new(items.into_iter().enumerate()), Mutex::new(Vec::new()));
    let next = || queue.lock().next();
    let work = || {
        IS_SHARING.set(true);
        while let Some((index, item)) = next() {
            let result = guard(|| task(item));
            results.lock().push((index, result));
        }
        IS_SHARING.set(false);
    };
    thread::scope(|scope| {
        // A thread that cannot start leaves its share to the others.
        let start =
            |_| thread::Builder::new().name("rustops-helper".to_owned()).spawn_scoped(scope, work).ok();
        let helpers: Vec<_> = (1..threads).filter_map(start).collect();
        work();
        // The scope alone would not wait for a thread's last instructions, which lie in a library that is
        // unloaded.
        helpers.into_iter().for_each(|helper| _ = helper.join());
    });
    let mut results = results.into_inner();
    results.sort_unstable_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
