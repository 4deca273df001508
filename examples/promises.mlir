// Standardises a vector in three functions that run at once, and meet only through promises.

func.func @centre(%x: tensor<?xf32>, %out: !mlrt.promise) {
  %mean = np.mean(%x)
  %centred = np.subtract(%x, %mean)
  mlrt.promise(%out, %centred)
  return
}

func.func @spread(%in: !mlrt.future, %out: !mlrt.promise) {
  %centred = mlrt.await(%in) : tensor<?xf32>
  %squares = np.square(%centred)
  %variance = np.mean(%squares)
  %deviation = np.sqrt(%variance)
  mlrt.promise(%out, %deviation)
  return
}

func.func @main(%x: tensor<?xf32>)
    -> (tensor<?xf32> {mlrt.name = "scores"}, tensor<f32> {mlrt.name = "deviation"}) {
  %set_centred, %set_deviation, %centred, %deviation = mlrt.allocate_futures() {num = 2}
  // @spread starts first, and waits for what @centre will compute.
  %first = mlrt.async(%centred, %set_deviation) {callee = @spread}
  %second = mlrt.async(%x, %set_centred) {callee = @centre}
  %c, %d = mlrt.await_all(%centred, %deviation) : tensor<?xf32>, tensor<f32>
  %scores = np.divide(%c, %d)
  mlrt.await_all_handle(%first, %second)
  return %scores, %d
}
