"""Generators of texts that grow with `n` in one respect, which mutation would never produce."""

T = "tensor<?xf32>"
BATCHED = "mlrt.batch_function(%x0) {callee = @f0}"


def repeat(pattern, count, separator=", "):
    """Join `count` copies of `pattern`, with N replaced by the index and M by the index plus 1."""
    return separator.join(
        pattern.replace("N", str(n)).replace("M", str(n + 1)) for n in range(count)
    )


def lines(pattern, count):
    return repeat(pattern, count, "\n") + "\n"


def function(name, body, params=f"%x0: {T}", results=T):
    return f"func.func @{name}({params}) -> ({results}) {{\n{body}\n}}\n"


def chain(count, body):
    """Functions @f0 to @fN, all but the last with `body`, and a @main to call @f0."""
    last = function(f"f{count}", "return %x0")
    main = function("main", "%y = mlrt.call(%x0) {callee = @f0} return %y")
    return lines(function("fN", body), count) + last + main


def call_chain(n):
    return chain(n, "%y = mlrt.call(%x0) {callee = @fM} return %y")


def doubling_calls(n):
    body = "%y = mlrt.call(%x0) {callee = @fM} %z = mlrt.call(%y) {callee = @fM} return %z"
    return chain(n, body)


def chain_of_variables(n):
    declared = lines('mlrt.variable() {name = "vN", value = dense<1.0> : tensor<1xf32>}', n)
    body = (
        'mlrt.assign_variable(%x0) {variable = "vN"} %y = mlrt.call(%x0) {callee = @fM} return %y'
    )
    return declared + chain(n, body)


def long_fused_chain(n):
    return function("main", lines("%xM = np.tanh(%xN)", n) + f"return %x{n}")


def many_parameters(n):
    body = f"%y = np.concatenate({repeat('%xN', n)}) return %y"
    return function("main", body, repeat(f"%xN: {T}", n))


def many_branches(n):
    body = lines(
        "%cN = np.const() {value = dense<N.5> : tensor<f32>}"
        "%yN = np.add(%x0, %cN) {cost = 1000000}",
        n,
    )
    return function("main", f"{body} return {repeat('%yN', n)}", results=repeat(T, n))


def many_cases(n):
    body = f"%y = mlrt.case(%i, %x0) {{branches = [{repeat('@fN', n)}]}} return %y"
    return lines(function("fN", "return %x0"), n) + function(
        "main", body, f"%i: tensor<i64>, %x0: {T}"
    )


def many_futures(n):
    body = f"%p:{n}, %f:{n} = mlrt.allocate_futures() {{num = {n}}}\n"
    body += lines("mlrt.promise(%p#N, %x0)", n)
    return function("main", f"{body} %y:{n} = mlrt.await_all({repeat('%f#N', n)}) return %y#0")


def many_exports(n):
    return lines(function("fN", "return %x0").replace(") {", ") attributes {exported} {"), n)


def many_results_of_many_calls(n):
    wide = function("f", f"return {repeat('%x0', n)}", results=repeat(T, n))
    return wide + function("main", lines("mlrt.call(%x0) {callee = @f}", 2 * n) + "return %x0")


def millions_of_futures(n):
    return function("main", lines("mlrt.allocate_futures() {num = 1000000}", n) + "return %x0")


def growing_sizes(n):
    body = lines("%xM = np.concatenate(%xN, %xN)", n)
    return function("main", f"{body} return %x{n}")


def many_splats(n):
    body = "%cN = np.const() {value = dense<N.0> : tensor<128x128xf32>} %dN = np.exp(%cN)"
    results = repeat("tensor<128x128xf32>", n)
    return function("main", f"{lines(body, n)} return {repeat('%dN', n)}", results=results)


def folds_in_many_functions(n):
    body = "%c = np.const() {value = dense<1.0> : tensor<16384xf32>} %e0 = np.exp(%c)\n"
    body += lines("%eM = np.concatenate(%eN, %eN)", 9)
    return many_exports(n // 5).replace("return %x0", f"{body} return %e9")


def batched_call_chain(n):
    return call_chain(n).replace("mlrt.call(%x0) {callee = @f0}", BATCHED)


def batched_doubling_calls(n):
    return doubling_calls(min(n, 50)).replace("mlrt.call(%x0) {callee = @f0}", BATCHED)


def nested_list_type(n):
    return function("main", "return", f"%x: {'!mlrt.list<' * 9 * n}{T}{'>' * 9 * n}", "")


def long_name(n):
    return function("main", f"return %{'x' * 100 * n}")


TEXTS = [
    call_chain,
    doubling_calls,
    chain_of_variables,
    long_fused_chain,
    many_parameters,
    many_branches,
    many_cases,
    many_futures,
    many_exports,
    many_results_of_many_calls,
    millions_of_futures,
    growing_sizes,
    many_splats,
    folds_in_many_functions,
    batched_call_chain,
    batched_doubling_calls,
    nested_list_type,
    long_name,
]
