// pad_sequences, whose subject is Python's own sequences.
#include "assay/python/bindings.h"

#include <algorithm>

namespace assay::python {
namespace {

py::object longest(const py::object& seqs) {
  size_t length = 0;
  for (const py::handle seq : seqs) length = std::max(length, py::len(seq));
  return py::int_(length);
}

// Python's own operators, so that any type of row or length behaves as it would there.
py::object padded(const py::handle& seq, const py::list& pad, const py::object& length, bool left) {
  const py::object padding = pad * (length - py::int_(py::len(seq)));
  py::object row = left ? padding + seq : seq + padding;
  // An array's + adds the elements.
  TORCH_CHECK_TYPE(py::len(row) == py::len(seq) + py::len(padding),
                   "pad_sequences: needs rows that are lists, got ", Py_TYPE(seq.ptr())->tp_name,
                   "; convert them with tolist()");
  return row;
}

py::list pad_sequences(const py::object& seqs, const py::object& pad_value,
                       const py::object& padding, const py::object& pad_to) {
  const bool left = padding.equal(py::str("left"));
  if (!left && !padding.equal(py::str("right"))) {
    raise(PyExc_ValueError, "pad_sequences: needs padding of 'right' or 'left', got " +
                                py::repr(padding).cast<std::string>());
  }
  const py::tuple all(seqs);  // A generator can be read only once.
  const py::object length = pad_to.is_none() ? longest(all) : pad_to;
  py::list pad;
  pad.append(pad_value);
  py::list rows;
  for (const py::handle seq : all) rows.append(padded(seq, pad, length, left));
  return rows;
}

}  // namespace

void bind_sampling(py::module_& module) {
  module.def("pad_sequences", &pad_sequences, "seqs"_a, "pad_value"_a, "padding"_a = "right",
             "pad_to"_a = py::none(),
             "pad_sequences(seqs, pad_value, padding='right', pad_to=None)\n--\n\n"
             "New lists, padded to `pad_to` or to the longest. None is ever truncated.");
}

}  // namespace assay::python
