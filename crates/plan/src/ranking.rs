//! Which of several paths to use.

/// Those that work and are not draining; else those that work. When none seems to, the probes may
/// be wrong, so all.
pub(crate) fn best<T>(
    paths: Vec<T>,
    works: impl Fn(&T) -> bool,
    is_draining: impl Fn(&T) -> bool,
) -> Vec<T> {
    let rank = |path: &T| (!works(path), works(path) && is_draining(path));
    let best = paths.iter().map(rank).min();
    paths.into_iter().filter(|path| Some(rank(path)) == best).collect()
}
