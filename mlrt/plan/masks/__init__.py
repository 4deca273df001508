"""Finds the positions of a padded batch that no output depends on, so that a call can skip them.

A region's ops are divided in two. The *prelude* is the light work on ids, masks and sizes. The
*body* is the embeddings, the products and all that follows from them.

1. `flat_code` inlines the region's calls, and divides its ops.
2. `axes` follows each axis through the body, to find those that hold rows and positions.
3. `proof` shows that the body treats positions alike, and that wherever it sums over them, a *gate*
   decides which terms are zero. A gate is computed from the prelude's values alone.
4. At run time the prelude is computed for the whole batch, as written, so whatever it makes of a
   position or of the length is right. `gates` then tells which positions each row needs, given
   `bounds` on the values that are not computed.
5. `body` is the body as a region of its own, which runs on just those positions, for each of the
   `groups` of rows.
"""
