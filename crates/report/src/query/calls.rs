//! Attributes weight to functions, and to the calls between them.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::function::Function;
use super::selection::Query;
use super::stack::Stack;
use super::weight::Weight;

/// One row of [`Query::functions`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct FunctionWeights<'a> {
    /// The function.
    pub function: Function<'a>,
    /// The stacks in which it is the innermost function.
    pub self_weight: Weight,
    /// The stacks that it is anywhere in.
    pub total_weight: Weight,
    /// It is never innermost, and has a single callee. Asking [`Query::callees`] of each function
    /// would take a pass for each.
    pub(crate) is_pass_through: bool,
}

impl<'a> Query<'a> {
    /// The functions that have weight: by falling self weight, then falling total weight, then name.
    ///
    /// - Inlined code counts for the function that holds it, as it does in `perf report`.
    /// - A wait counts for its innermost user function, since in the kernel all waits end in the
    ///   scheduler. Its kernel frames count only if it has no others.
    /// - A recursive function counts once for each stack.
    /// - A stack with no frames counts for no function.
    pub fn functions(&self) -> Vec<FunctionWeights<'a>> {
        struct Row<'a> {
            self_weight: Weight,
            total_weight: OncePerStack,
            first_callee: Option<Function<'a>>,
            is_pass_through: bool,
        }
        let mut rows = FxHashMap::default();
        self.for_each_call(|stack, function, callee| {
            let row = rows.entry(function).or_insert_with(|| Row {
                self_weight: Weight::default(),
                total_weight: OncePerStack::default(),
                first_callee: callee,
                is_pass_through: callee.is_some(),
            });
            row.total_weight.add(stack);
            row.is_pass_through &= callee == row.first_callee;
            if callee.is_none() {
                row.self_weight += stack.weight;
            }
        });
        let mut rows: Vec<_> = rows
            .into_iter()
            .map(|(function, row)| FunctionWeights {
                function,
                self_weight: row.self_weight,
                total_weight: row.total_weight.sum,
                is_pass_through: row.is_pass_through,
            })
            .filter(|row| row.total_weight.total > 0)
            .collect();
        rows.sort_unstable_by_key(|row| {
            let weights = (row.self_weight.total, row.total_weight.total);
            (Reverse(weights), row.function)
        });
        rows
    }

    /// The functions that call `function` directly, each with the weight of the stacks in which it
    /// does: by falling weight, then name.
    ///
    /// Frames count as in [`functions`](Self::functions). With recursion a stack can count for
    /// several callers, once for each, and `function` can be among them.
    pub fn callers(&self, function: Function<'_>) -> Vec<(Function<'a>, Weight)> {
        self.rank_calls(|caller, callee| (callee == function).then_some(caller))
    }

    /// The functions that `function` calls directly, counted and ordered as in
    /// [`callers`](Self::callers).
    pub fn callees(&self, function: Function<'_>) -> Vec<(Function<'a>, Weight)> {
        self.rank_calls(|caller, callee| (caller == function).then_some(callee))
    }

    /// Sums each call under the function that `pick` makes of its caller and callee.
    fn rank_calls(
        &self,
        pick: impl Fn(Function<'a>, Function<'a>) -> Option<Function<'a>>,
    ) -> Vec<(Function<'a>, Weight)> {
        let mut sums = FxHashMap::<_, OncePerStack>::default();
        self.for_each_call(|stack, caller, callee| {
            if let Some(function) = callee.and_then(|callee| pick(caller, callee)) {
                sums.entry(function).or_default().add(stack);
            }
        });
        let rows = sums.into_iter().map(|(function, it)| (function, it.sum));
        let mut rows: Vec<_> = rows.filter(|(_, weight)| weight.total > 0).collect();
        rows.sort_unstable_by_key(|&(function, weight)| (Reverse(weight.total), function));
        rows
    }

    /// Visits each function that counts in each stack, with its callee there. The one that gets
    /// the stack's self weight has none.
    fn for_each_call(
        &self,
        mut visit: impl FnMut(&NumberedStack, Function<'a>, Option<Function<'a>>),
    ) {
        for (number, stack) in self.stacks().enumerate() {
            let weight = stack.weight();
            let numbered = NumberedStack { number, weight };
            let mut callee = None;
            for function in counted_functions(stack) {
                visit(&numbered, function, callee.replace(function));
            }
        }
    }
}

/// The functions that a stack counts for, the innermost first. [`Query::functions`] has the rules.
fn counted_functions(stack: Stack<'_>) -> impl Iterator<Item = Function<'_>> {
    let functions = || {
        let frames = stack.frames().filter(|frame| !frame.is_inlined);
        frames.map(|frame| frame.function)
    };
    let first_user = || functions().position(|function| !function.is_kernel());
    let skipped = stack.is_waiting().then(first_user).flatten();
    functions().skip(skipped.unwrap_or(0))
}

struct NumberedStack {
    number: usize,
    weight: Weight,
}

/// A sum that a recursive stack adds to only once.
#[derive(Default)]
struct OncePerStack {
    sum: Weight,
    last_stack: Option<usize>,
}

impl OncePerStack {
    fn add(&mut self, stack: &NumberedStack) {
        if self.last_stack.replace(stack.number) != Some(stack.number) {
            self.sum += stack.weight;
        }
    }
}
