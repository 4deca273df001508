// The source of golden_v1_control.mlrt. With golden_v1, it has every control op of version 1.
func.func @twice(%x: tensor<i64>) -> tensor<i64> {
  %y = np.add(%x, %x)
  return %y
}

func.func @square(%x: tensor<i64>) -> tensor<i64> {
  %y = np.multiply(%x, %x)
  return %y
}

func.func @grow(%x: tensor<i64>) -> (tensor<i64>, tensor<i1>) {
  %y = mlrt.call(%x) {callee = @twice}
  %limit = np.const() {value = dense<100> : tensor<i64>}
  %again = np.less(%y, %limit)
  return %y, %again
}

func.func @step(%next: !mlrt.promise, %before: !mlrt.future, %after: !mlrt.promise) {
  %x = mlrt.await(%before) : tensor<i64>
  %y, %again = mlrt.call(%x) {callee = @grow}
  mlrt.promise(%next, %again)
  mlrt.promise(%after, %y)
  return
}

func.func @produce(%x: tensor<i64>, %done: !mlrt.promise) {
  mlrt.enqueue(%x) {queue = "golden", capacity = 2}
  mlrt.close_queue() {queue = "golden"}
  mlrt.promise_control(%done)
  return
}

func.func @main(%x: tensor<i64>) -> (tensor<i64>, tensor<i64>, tensor<i64>, tensor<i1>) {
  %yes = np.const() {value = dense<true> : tensor<i1>}
  %one = np.const() {value = dense<1> : tensor<i64>}
  %go = np.greater(%x, %one)
  %which = np.astype(%go) {dtype = i64}
  %a = mlrt.cond(%go, %x) {then = @twice, else = @square}
  %b = mlrt.case(%which, %a) {branches = [@twice, @square]}
  %c = mlrt.try_call(%b) {callee = @twice, fallback = @square, timeout = 60.0}
  %d = mlrt.while(%yes, %c) {body = @grow}
  %later = mlrt.async_while(%yes, %x) {body = @step, limit = 2}
  %p, %f = mlrt.allocate_futures() {num = 1}
  mlrt.promise_future(%p, %later)
  %any = mlrt.await_all(%f)
  %e = mlrt.cast(%any) : tensor<i64>
  %signal, %done = mlrt.allocate_control_futures() {num = 1}
  %h = mlrt.async(%b, %signal) {callee = @produce}
  mlrt.await_control(%done)
  mlrt.await_all_control(%done)
  mlrt.await_all_handle(%h)
  %g = mlrt.dequeue() {queue = "golden"} : tensor<i64>
  %default, %ok = mlrt.dequeue_or(%x) {queue = "golden"}
  return %d, %e, %g, %ok
}

func.func @"main#1"(%x: tensor<f32>) -> (tensor<2xi4>, tensor<2xbf16>, tensor<2xcomplex<f32>>)
    attributes {exported} {
  %narrow = np.const() {value = dense<[-8, 7]> : tensor<2xi4>}
  %half = np.const() {value = dense<[1.5, -2.0]> : tensor<2xbf16>}
  %pairs = np.const() {value = dense<[(1.0, 2.0), (3.0, 4.0)]> : tensor<2xcomplex<f32>>}
  return %narrow, %half, %pairs
}
