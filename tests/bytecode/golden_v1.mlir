// The source of golden_v1.mlrt. It uses every kind of type and attribute that version 1 stores.
mlrt.variable() {name = "history", value = dense<[1, 2]> : tensor<2xi32>, type = tensor<?xi32>}

func.func @extend(%old: tensor<?xi32>, %more: !mlrt.optional<tensor<?xi32>>) -> tensor<?xi32> {
  %tail = mlrt.optional_get(%more, %old)
  %new = np.concatenate(%old, %tail)
  return %new
}

func.func @record(%more: !mlrt.optional<tensor<?xi32>>) -> tensor<?xi32> attributes {exported} {
  %new = mlrt.update_variable(%more) {variable = "history", callee = @extend}
  return %new
}

func.func @forget(%n: tensor<i64>) -> tensor<1xi64> attributes {exported} {
  %old = mlrt.read_variable() {variable = "history"} loc("Read"("model.onnx":0:0))
  %nine = np.const() {value = dense<[9]> : tensor<1xi32>}
  mlrt.assign_variable(%nine) {variable = "history"}
  %length = np.shape(%old)
  %scaled = np.multiply(%length, %n)
  return %scaled
}

func.func @double(%i: tensor<i64>, %x: tensor<*xf32>) -> tensor<*xf32> {
  %y = np.add(%x, %x) {cost = 7}
  return %y
}

func.func @words() -> (tensor<2x!mlrt.string> {mlrt.name = "words"}) attributes {exported} {
  %w = np.const() {value = dense<["grüß", ""]> : tensor<2x!mlrt.string>}
  return %w
}

func.func @main(%x: tensor<?x4xf32, ["batch", ""]>, %n: tensor<i64>)
    -> (tensor<?x4xf32, ["batch", ""]> {mlrt.name = "y"}, !mlrt.list<tensor<*xf32>>,
        !mlrt.list<tensor<2xi8>>, tensor<?xf64>)
    attributes {mlrt.cost_threshold = 1000} {
  %ones = np.const() {value = dense<1.0> : tensor<4xf32>}
  %bias = np.const() {value = dense<[0.0, 1.0, 2.0, 3.0]> : tensor<4xf32>}
  %norm = nn.layer_norm(%x, %ones, %bias) {epsilon = 0.25}
  %y = nn.gelu(%norm) {approximate = "tanh"}
  %copies = mlrt.map_fn(%n, %x) {body = @double}
  %empty = mlrt.list() {element = tensor<2xi8>}
  %sum = np.sum(%x) {axis = [1], keepdims = false}
  %wide = np.astype(%sum) {dtype = f64}
  return %y, %copies, %empty, %wide
}
