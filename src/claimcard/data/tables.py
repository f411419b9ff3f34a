"""Tables of model inputs, each stored in the user's own container type.

Every operation preserves the container type, column types, categories and index. Models receive `native`. Statistics
and reports use `frame`, a pandas view that is never passed to a model.
"""

import hashlib
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from scipy import sparse

from claimcard.core.arrays import Indices, slices
from claimcard.core.constants import MAX_TABLE_ROWS, check_rows
from claimcard.core.errors import InputError, first_line, listing, suggestion
from claimcard.core.stats import distinct, rows_by
from claimcard.data.coded import Cells, Coded, as_cells

Frame: TypeAlias = Any  # A pandas DataFrame. pandas is imported lazily, because text audits do not need it.
Digests: TypeAlias = np.ndarray[Any, np.dtype[np.void]]  # One SHA-256 digest for each row.

DIGEST = np.dtype("V32")
MAX_EXACT_FLOAT = 2**53
MAX_SPARSE_COLUMNS = 100


class Table(ABC):
    """A table in the user's container, `native`. The columns of an array are named by position."""

    has_names = True
    missing: Any = np.nan  # The value of an empty cell.
    _keys: Indices | None = None

    def __init__(self, native: Any) -> None:
        self.native = native

    def __len__(self) -> int:
        return int(self.native.shape[0])

    @cached_property
    @abstractmethod
    def names(self) -> list[Any]: ...

    @abstractmethod
    def take(self, rows: Indices) -> Self:
        """Return a copy of these rows, which may repeat."""

    @abstractmethod
    def select(self, positions: Sequence[int], names: Sequence[Any] | None = None) -> Self:
        """Return the columns at these positions, renamed if `names` is given."""

    @abstractmethod
    def cells(self, name: Hashable) -> Cells:
        """Return a column's exact values as Python objects."""

    def coded(self, name: Hashable) -> Coded:
        """Return a column's exact values in compact form."""
        return Coded.of(self.cells(name))

    @abstractmethod
    def with_values(self, name: Hashable, values: Sequence[Any] | Cells) -> Self:
        """Return a copy with one column's values replaced. Its type is widened only if it cannot hold a value."""

    @abstractmethod
    def concat(self, other: Self) -> Self:
        """Return these rows followed by those of a table with the same columns."""

    @abstractmethod
    def to_pandas(self) -> Frame: ...

    @cached_property
    def frame(self) -> Frame:
        """A pandas view for statistics. Columns with duplicate names are ambiguous, so they are omitted."""
        frame = self.to_pandas()
        return frame.loc[:, ~frame.columns.duplicated(keep=False)].reset_index(drop=True).infer_objects()

    def series(self, name: Hashable) -> Any:
        """Return one column of `frame`."""
        self.position(name)
        return self.frame[name]

    def columns(self) -> Iterator[tuple[Any, Any]]:
        """Yield the names and columns of `frame`, one at a time. A column of texts may become categorical."""
        return iter(self.frame.items())

    def for_statistics(self) -> "PandasTable":
        """Return `frame` as a table."""
        return PandasTable(self.frame)

    @property
    def labels(self) -> Any:
        """The pandas index."""
        return self.to_pandas().index

    def renumbered(self) -> "PandasTable":
        """Return a pandas table in which every subset of the rows is indexed from 0."""
        return PandasTable(self.to_pandas(), RESET_INDEX)

    def loaded(self) -> "Table":
        """Return the table with all its cells in memory."""
        return self

    def parts(self) -> Iterator[tuple[Indices | slice, "Table"]]:
        """Yield subsets of the rows that fit in memory, each with its positions. Together they hold every row once."""
        yield slice(None), self

    @cached_property
    def _positions(self) -> Mapping[Hashable, list[int]]:
        positions = defaultdict(list)
        for position, name in enumerate(self.names):
            positions[name].append(position)
        return positions

    def position(self, name: Hashable) -> int:
        matches = self._positions.get(name) if isinstance(name, Hashable) else None
        if not matches:
            raise InputError(f"The data have no column {name!r}. {suggestion(str(name), map(str, self.names))}")
        if len(matches) > 1:
            raise InputError(f"The data have {len(matches)} columns called {name!r}. Rename all but one.")
        return matches[0]

    def only(self, names: Sequence[Any]) -> Self:
        return self.select([self.position(name) for name in names])

    def without(self, names: Sequence[Any]) -> Self:
        kept = [position for position, name in enumerate(self.names) if name not in names]
        return self if len(kept) == len(self.names) else self.select(kept)

    def title(self, name: Hashable) -> str:
        """Return a column's display name for reports."""
        return str(name).strip() if self.has_names else f"input column {name}"

    def batches(self, rows: Indices) -> list[Indices]:
        """Split the positions in `rows` into batches that can each be passed to a model in one call."""
        return [np.arange(len(rows))]

    def digests(self) -> Digests:
        """Return a hash of each row's content."""
        digests = np.empty(len(self), dtype=DIGEST)
        for positions, part in self.parts():
            digests[positions] = part._digests()
        self._keys = keys_of(digests)
        return digests

    @property
    def keys(self) -> Indices:
        """The start of each row's digest, as an integer."""
        return keys_of(self.digests()) if self._keys is None else self._keys

    def _digests(self) -> Digests:
        import pandas as pd

        frame = self.to_pandas()
        columns = [frame.iloc[:, position].reset_index(drop=True) for position in range(frame.shape[1])]
        # Row numbers are not content, but index labels are: the concept may be an index level.
        if is_labelled_index(frame.index):
            columns += [pd.Series(frame.index.get_level_values(level)) for level in range(frame.index.nlevels)]
        hashable = pd.DataFrame(dict(enumerate(map(_hashable, columns))))
        hashes = pd.util.hash_pandas_object(hashable, index=False).to_numpy().view("V8")
        digests = np.empty(len(hashes), dtype=DIGEST)
        for part in slices(len(hashes)):  # Stored fingerprints depend on this second hash.
            digests[part] = as_digests([hashlib.sha256(row_hash).digest() for row_hash in hashes[part].tolist()])
        return digests


def as_digests(digests: list[bytes]) -> Digests:
    return np.frombuffer(b"".join(digests), dtype=DIGEST)


def keys_of(digests: Digests) -> Indices:
    """Return the first 8 of each digest's 32 bytes, as an integer."""
    return digests.view(np.int64)[::4].copy()


def is_nested(column: Any) -> bool:
    """Whether a `Series` has an Arrow type whose cells are lists or dicts."""
    return bool(getattr(getattr(column.dtype, "pyarrow_dtype", None), "num_fields", 0))


def _hashable(column: Any) -> Any:
    """Convert object and nested cells to strings, because pandas cannot hash lists or arrays."""
    import pandas as pd

    if column.dtype == object or is_nested(column):
        cells = Coded.of(column.astype(object))
        cells = cells.mapped(lambda cell: repr(cell.tolist() if hasattr(cell, "tolist") else cell))
        return pd.Series(cells.entries[cells.codes], dtype=object)
    if isinstance(column.dtype, pd.StringDtype):  # A category has the hash of its text, which is then computed once.
        return pd.Series(pd.Categorical.from_codes(*column.factorize()))
    return column


def is_default_index(index: Any) -> bool:
    """Whether a pandas index is unnamed and counts 0, 1, 2 and so on, in order."""
    import pandas as pd

    return index.name is None and bool(index.equals(pd.RangeIndex(len(index))))


def is_labelled_index(index: Any) -> bool:
    """Whether a pandas index has a name or non-integer labels, and so is more than row numbers."""
    return any(index.names) or index.dtype.kind not in "iu"


class IndexTraits(NamedTuple):
    """Properties of a pandas index before its rows were duplicated to make pairs.

    Attributes:
        is_unique: Whether no label was repeated.
        is_row_numbering: Whether it was unnamed with the labels 0, 1, 2 and so on, like pandas' default index.
        restarts: Whether every subset of rows is renumbered from 0, like a new frame.
    """

    is_unique: bool
    is_row_numbering: bool
    restarts: bool = False

    @classmethod
    def of(cls, index: Any) -> "IndexTraits":
        are_numbers = index.name is None and index.dtype.kind in "iu" and len(index) > 0
        count = len(index) if index.is_unique or not are_numbers else index.nunique()
        return cls(index.is_unique, bool(are_numbers and index.min() == 0 and index.max() == count - 1))


RESET_INDEX = IndexTraits(is_unique=True, is_row_numbering=True, restarts=True)


class PandasTable(Table):
    def __init__(self, native: Frame, index: IndexTraits | None = None) -> None:
        self.index = index or IndexTraits.of(native.index)
        super().__init__(native.set_axis(range(len(native))) if self.index.restarts else native)

    @cached_property
    def names(self) -> list[Any]:
        return self.native.columns.tolist()

    def take(self, rows: Indices) -> Self:
        return type(self)(self.native.take(rows), self.index)

    def select(self, positions: Sequence[int], names: Sequence[Any] | None = None) -> Self:
        chosen = self.native.iloc[:, list(positions)]
        return type(self)(chosen if names is None else chosen.set_axis(list(names), axis=1), self.index)

    def column(self, position: int) -> Any:
        """Return a column as a `Series` with its own dtype."""
        return self.native.iloc[:, position]

    @property
    def dtypes(self) -> list[Any]:
        return self.native.dtypes.tolist()

    def cells(self, name: Hashable) -> Cells:
        return self.column(self.position(name)).astype(object).to_numpy(copy=True)

    def coded(self, name: Hashable) -> Coded:
        return Coded.of(self.column(self.position(name)))

    def with_values(self, name: Hashable, values: Sequence[Any] | Cells) -> Self:
        import pandas as pd

        position = self.position(name)
        cells = values if isinstance(values, Coded) else Coded.listed(as_cells(values))
        codes, used = pd.factorize(cells.codes)  # New categories are added in their order of appearance.
        column = pandas_column(as_cells(cells.entries.take(used).tolist()), self.dtypes[position])
        return self.with_array(position, column.take(codes))

    def with_first_column(self, name: Hashable, values: Any) -> Self:
        """Return a copy with an array inserted before the other columns."""
        changed = self.native.copy(deep=False)
        changed.insert(0, name, values)
        return type(self)(changed, self.index)

    def with_array(self, position: int, column: Any) -> Self:
        """Return a copy with the column at `position` replaced by this `Series`, keeping the dtype of the `Series`."""
        changed = self.native.copy(deep=False)
        changed.isetitem(position, column.set_axis(changed.index))
        return type(self)(changed, self.index)

    def concat(self, other: Self) -> Self:
        import pandas as pd

        index = self.index._replace(is_unique=self.index.is_unique and other.index.is_unique)
        joined = type(self)(pd.concat([self.native, other.native]), index)
        # pandas would cast mismatched categoricals to object, and large integers with missing values to float.
        for position, (left, right) in enumerate(zip(self.native.dtypes, other.native.dtypes, strict=True)):
            if left != right:
                cells = np.concatenate([part.native.iloc[:, position].astype(object) for part in (self, other)])
                joined = joined.with_array(position, pandas_column(cells, left))
        return joined

    def to_pandas(self) -> Frame:
        return self.native

    def batches(self, rows: Indices) -> list[Indices]:
        """Put rows that share an index label, as a pair's members do, in separate batches.

        Model code may align on the index, which requires unique labels.
        """
        if not self.index.is_unique:
            return super().batches(rows)
        label = rows if self.index.restarts else self.labels[rows].factorize(use_na_sentinel=False)[0]
        if len(distinct(label)) == len(rows):
            return super().batches(rows)
        order = np.argsort(label, kind="stable")
        occurrence = np.empty_like(order)
        occurrence[order] = np.arange(len(rows)) - label[order].searchsorted(label[order])
        return list(rows_by(occurrence).values())


def pandas_column(cells: Cells, dtype: Any) -> Any:
    """Return the cells as a `Series` of this dtype, or of the nearest dtype that preserves their values."""
    import pandas as pd

    new = pd.Series(cells, dtype=object)
    is_missing = new.isna()
    if isinstance(dtype, pd.CategoricalDtype):
        present = new[~is_missing]
        added = list(present[~present.isin(dtype.categories)].unique())
        return new.astype(pd.CategoricalDtype([*dtype.categories, *added], dtype.ordered) if added else dtype)
    if dtype == np.dtype(object):
        return new
    with suppress(TypeError, ValueError, OverflowError):
        typed = new.astype(dtype)
        # Rounding is accepted in a float column, since the user's own float32 values are rounded too.
        is_exact = dtype.kind not in "biuO" or (typed.astype(object)[~is_missing] == new[~is_missing]).all()
        if is_exact and typed.isna().equals(is_missing):
            return typed
    if dtype.kind in "iu" and is_missing.any():
        if not (abs(new[~is_missing]) > MAX_EXACT_FLOAT).any():
            return new.astype(float)
        for nullable in ("Int64", "UInt64")[dtype.kind == "u" :]:
            with suppress(TypeError, OverflowError):
                return new.astype(nullable)
        return new
    return new.infer_objects()


class ArrowTable(Table):
    """A `pyarrow.Table`. Record batches are converted to tables."""

    missing = None

    @property
    def arrow(self) -> Any:
        return self.native

    def _wrap(self, arrow: Any) -> Self:
        return type(self)(arrow)

    @cached_property
    def names(self) -> list[Any]:
        return list(self.arrow.column_names)

    def take(self, rows: Indices) -> Self:
        import pyarrow as pa

        columns = [_arrow_take(column, rows) for column in self.arrow.columns]
        return self._wrap(pa.Table.from_arrays(columns, schema=self.arrow.schema))

    def select(self, positions: Sequence[int], names: Sequence[Any] | None = None) -> Self:
        chosen = self.arrow.select(list(positions))
        return self._wrap(chosen if names is None else chosen.rename_columns(list(names)))

    def cells(self, name: Hashable) -> Cells:
        return as_cells(self.arrow.column(self.position(name)).to_pylist())

    def with_values(self, name: Hashable, values: Sequence[Any] | Cells) -> Self:
        position = self.position(name)
        column = _arrow_column(list(values), self.arrow.column(position))
        return self._wrap(self.arrow.set_column(position, self.arrow.field(position).with_type(column.type), column))

    def concat(self, other: Self) -> Self:
        import pyarrow as pa

        return self._wrap(pa.concat_tables([self.arrow, other.arrow], promote_options="permissive"))

    def to_pandas(self) -> Frame:
        return arrow_to_pandas(self.arrow.replace_schema_metadata())


def _arrow_take(column: Any, rows: Indices) -> Any:
    import pyarrow as pa

    try:
        return column.take(rows)
    except pa.ArrowNotImplementedError:  # For example, for `string_view`.
        return pa.array([column[row].as_py() for row in rows.tolist()], column.type)


def _arrow_column(values: list[Any], template: Any) -> Any:
    import pyarrow as pa

    if pa.types.is_dictionary(template.type):
        # Preserve the order of the categories, which defines their codes.
        known = template.combine_chunks().dictionary.to_pylist()
        distinct = [value for value in dict.fromkeys([*known, *values]) if value is not None]
        codes = {value: code for code, value in enumerate(distinct)}
        indices = pa.array([codes.get(value) for value in values], template.type.index_type)
        categories = pa.array(distinct, template.type.value_type)
        return pa.DictionaryArray.from_arrays(indices, categories, ordered=template.type.ordered)
    with suppress(pa.ArrowException, OverflowError):
        column = pa.array(values, template.type)
        if not pa.types.is_integer(template.type) or column.to_pylist() == values:
            return column
    return pa.array(values)


def arrow_to_pandas(table: Any) -> Frame:
    """Convert an Arrow table to pandas, keeping large integers exact in columns with missing values."""
    import pandas as pd
    import pyarrow as pa

    try:
        frame = table.to_pandas()
    except pa.ArrowNotImplementedError as error:
        raise InputError(f"pandas cannot hold a column ({first_line(error)}). Cast it to a simpler type.") from error
    except pa.ArrowInvalid:  # Python's `time` cannot represent nanoseconds.
        frame = table.to_pandas(types_mapper=lambda kind: pd.ArrowDtype(kind) if kind == pa.time64("ns") else None)
    for position, name in enumerate(frame.columns):
        field = table.schema.get_field_index(str(name))
        if field >= 0 and frame.dtypes.iloc[position].kind == "f" and pa.types.is_integer(table.field(field).type):
            exact = frame.iloc[:, position].astype(float)
            if (exact.abs() >= MAX_EXACT_FLOAT).any() or exact.notna().all():
                exact = pandas_column(as_cells(table.column(field).to_pylist()), np.dtype(np.int64))
            frame.isetitem(position, pd.Series(exact.array, index=frame.index))
    return frame


class DatasetTable(ArrowTable):
    """A Hugging Face `Dataset`, preserving its features and output format."""

    @cached_property
    def arrow(self) -> Any:
        return self.native.with_format("arrow")[:]

    @cached_property
    def names(self) -> list[Any]:
        return list(self.native.column_names)

    def _wrap(self, arrow: Any) -> Self:
        from datasets import Dataset, DatasetInfo, Features
        from datasets.fingerprint import generate_random_fingerprint

        arrow = arrow.replace_schema_metadata()
        features = Features.from_arrow_schema(arrow.schema)
        for field in self.arrow.schema:
            if field.name in features and arrow.field(field.name).type == field.type:
                features[field.name] = self.native.features[field.name]
        dataset = Dataset(arrow, DatasetInfo(features=features), fingerprint=generate_random_fingerprint())
        settings = self.native.format
        columns = [name for name in dataset.column_names if name in settings["columns"] or name not in self.names]
        dataset.set_format(settings["type"], columns, settings["output_all_columns"], **settings["format_kwargs"])
        return type(self)(dataset)

    def cells(self, name: Hashable) -> Cells:
        """Return decoded values, so that an image column yields images."""
        self.position(name)
        return as_cells(self.native.with_format(None)[name][:])


class NarwhalsTable(Table):
    """Polars, or any other eager data frame that narwhals supports."""

    missing = None

    @property
    def _wrapped(self) -> Any:
        import narwhals

        return narwhals.from_native(self.native, eager_only=True)

    @cached_property
    def names(self) -> list[Any]:
        return list(self._wrapped.columns)

    def take(self, rows: Indices) -> Self:
        return type(self)(self._wrapped[rows].to_native())

    def select(self, positions: Sequence[int], names: Sequence[Any] | None = None) -> Self:
        chosen = self._wrapped[:, list(positions)]
        return type(self)(chosen.rename(dict(zip(chosen.columns, names or chosen.columns, strict=True))).to_native())

    def cells(self, name: Hashable) -> Cells:
        return as_cells(self._wrapped[:, self.position(name)].to_list())

    def with_values(self, name: Hashable, values: Sequence[Any] | Cells) -> Self:
        import narwhals

        wrapped = self._wrapped
        dtype = wrapped[:, self.position(name)].dtype
        values = list(values)
        if isinstance(dtype, narwhals.Enum):
            dtype = narwhals.Enum([value for value in dict.fromkeys([*dtype.categories, *values]) if value is not None])
        elif dtype.is_integer() and not _fits_integer_dtype(str(dtype).lower(), values):
            are_integers = all(value is None or isinstance(value, int) for value in values)
            dtype = narwhals.Int64() if are_integers else narwhals.Float64()
        column = narwhals.new_series(str(name), values, dtype, backend=wrapped.implementation)
        return type(self)(wrapped.with_columns(column).to_native())

    def concat(self, other: Self) -> Self:
        import narwhals

        left, right = self._wrapped, other._wrapped
        differing = [name for name in left.columns if left.schema[name] != right.schema[name]]
        # Columns with different dtypes are rebuilt from their values below. Until then, use a placeholder.
        right = right.with_columns(*(left[name][np.zeros(len(other), dtype=np.intp)] for name in differing))
        joined = type(self)(narwhals.concat([left, right]).to_native())
        for name in differing:
            joined = joined.with_values(name, np.append(self.cells(name), other.cells(name)))
        return joined

    def to_pandas(self) -> Frame:
        import narwhals

        # Arrow has no 128-bit integers.
        wide = [name for name, dtype in self._wrapped.schema.items() if dtype in (narwhals.Int128, narwhals.UInt128)]
        frame = arrow_to_pandas(self._wrapped.with_columns(narwhals.col(name).is_null() for name in wide).to_arrow())
        for name in wide:
            frame[name] = pandas_column(self.cells(name), np.dtype(np.int64))
        return frame


def _fits_integer_dtype(dtype: str, values: list[Any]) -> bool:
    count = 2 ** int(re.sub(r"\D", "", dtype))
    minimum = 0 if dtype.startswith("u") else -count // 2
    return all(value is None or (isinstance(value, int) and 0 <= value - minimum < count) for value in values)


class ArrayTable(Table):
    """A `[rows, columns]` NumPy array. `names` are the column names of the table that it was converted from, if any."""

    def __init__(self, native: Any, names: Sequence[Any] = ()) -> None:
        super().__init__(native)
        self._names = list(names)
        self.has_names = bool(names)

    @cached_property
    def names(self) -> list[Any]:
        return self._names or list(range(self.native.shape[1]))

    def take(self, rows: Indices) -> Self:
        return type(self)(self.native[rows], self._names)

    def select(self, positions: Sequence[int], names: Sequence[Any] | None = None) -> Self:
        kept = [self._names[position] for position in positions] if self._names else ()
        return type(self)(self.native[:, list(positions)], names or kept)

    def cells(self, name: Hashable) -> Cells:
        return self.native[:, self.position(name)].astype(object)

    def with_values(self, name: Hashable, values: Sequence[Any] | Cells) -> Self:
        column = _numpy_column(as_cells(values), self.native.dtype)
        changed = self.native.astype(np.result_type(self.native, column))
        changed[:, self.position(name)] = column
        return type(self)(changed, self._names)

    def concat(self, other: Self) -> Self:
        return type(self)(np.concatenate([self.native, other.native]), self._names)

    def to_pandas(self) -> Frame:
        import pandas as pd

        return pd.DataFrame(self.native, columns=self.names)


def _numpy_column(cells: Cells, dtype: np.dtype[Any]) -> Any:
    if dtype.kind in "US":  # Fixed-width string dtypes would truncate a longer value.
        return cells.astype(dtype.kind) if all(isinstance(cell, str | bytes) for cell in cells) else cells
    return np.asarray(pandas_column(cells, dtype))


class SparseTable(Table):
    """A SciPy sparse matrix or array. New zeros are not stored, which matters: XGBoost treats them as missing."""

    has_names = False

    @cached_property
    def _by_row(self) -> Any:
        return self.native.tocsr()

    def _wrap(self, matrix: Any) -> Self:
        return type(self)(type(self.native)(matrix))

    @cached_property
    def names(self) -> list[Any]:
        return list(range(self.native.shape[1]))

    def take(self, rows: Indices) -> Self:
        return self._wrap(self._by_row[rows])

    def select(self, positions: Sequence[int], names: Sequence[Any] | None = None) -> Self:
        return self._wrap(self._by_row[:, list(positions)])

    def cells(self, name: Hashable) -> Cells:
        return self.series(name).to_numpy(dtype=object)

    def series(self, name: Hashable) -> Any:
        import pandas as pd

        return pd.Series(self._by_row[:, [self.position(name)]].toarray().ravel(), name=name)

    def with_values(self, name: Hashable, values: Sequence[Any] | Cells) -> Self:
        position = self.position(name)
        column = _numpy_column(as_cells(values), self.native.dtype)
        old = self._by_row.tocoo()
        is_same = self.series(name).to_numpy() == column
        kept = (old.col != position) | is_same[old.row]
        filled = np.flatnonzero(~is_same & (column != 0))
        rows = np.append(old.row[kept], filled).astype(old.row.dtype)
        columns = np.append(old.col[kept], np.full(len(filled), position)).astype(old.col.dtype)
        return self._wrap(sparse.coo_array((np.append(old.data[kept], column[filled]), (rows, columns)), old.shape))

    def concat(self, other: Self) -> Self:
        return self._wrap(sparse.vstack([self._by_row, other._by_row], format="csr"))

    def to_pandas(self) -> Frame:
        """Convert only the densest columns, because the whole matrix may not fit in memory."""
        import pandas as pd

        counts = np.bincount(self._by_row.indices, minlength=self.native.shape[1])
        densest = np.sort(np.argsort(-counts, kind="stable")[:MAX_SPARSE_COLUMNS])
        return pd.DataFrame(self._by_row[:, densest].toarray(), columns=densest.tolist())

    def _digests(self) -> Digests:
        matrix = self._by_row.sorted_indices()
        cuts = matrix.indptr[1:-1]
        rows = zip(np.split(matrix.indices.astype(np.int64), cuts), np.split(matrix.data, cuts), strict=True)
        return as_digests([hashlib.sha256(columns.tobytes() + values.tobytes()).digest() for columns, values in rows])


def is_frame(value: Any) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


def table_of(value: Any) -> Table | None:
    """Wrap a container as a `Table`, or return None. Numeric arrays and arrays of text pairs are not tables."""
    if isinstance(value, Table):
        return value
    table = _wrap_container(value)
    if table is not None:
        check_rows(len(table), "the inputs", MAX_TABLE_ROWS)
        if not len(table):
            raise InputError("There are no inputs. Pass at least one example.")
    return table


def _wrap_container(value: Any) -> Table | None:
    library = type(value).__module__.partition(".")[0]
    names = getattr(value, "column_names", None)
    if isinstance(names, Mapping):
        raise InputError(f"This data set has the splits {listing(names)}. Pass one of them.")
    if is_frame(value):
        for name, dtype in value.dtypes.items():
            if "_view" in str(getattr(dtype, "pyarrow_dtype", "")):
                raise InputError(f"pandas cannot select rows of {name!r}, of type {dtype}. Cast it to a simpler type.")
        return PandasTable(value.copy())  # The user may modify the original later.
    if sparse.issparse(value):
        return SparseTable(value.copy())
    if library == "pyarrow" and names is not None:
        import pyarrow as pa

        return ArrowTable(pa.table(value))
    if names is not None and hasattr(value, "with_format") and hasattr(value, "__len__"):
        return DatasetTable(value)
    if isinstance(value, np.ndarray):
        return _wrap_array(value)
    if hasattr(value, "collect_schema"):
        import narwhals

        if isinstance(narwhals.from_native(value, pass_through=True), narwhals.LazyFrame):
            raise InputError("This data frame is lazy. Call its collect() first, and pass the result.")
        return NarwhalsTable(value)
    return None


def check_unmasked(value: Any) -> None:
    if isinstance(value, np.ma.MaskedArray) and np.count_nonzero(value.mask):
        raise InputError(
            "The inputs are a masked array, whose mask would not reach the model. Pass array.filled(np.nan). If the "
            "model reads the mask, pass lambda rows: model(np.ma.masked_invalid(rows)) as the model."
        )


def _wrap_array(array: Any) -> Table | None:
    check_unmasked(array)
    if array.dtype.names:
        import pandas as pd

        return PandasTable(pd.DataFrame(array))
    if array.ndim != 2 or array.dtype.kind in "biuf":
        return None
    string_count = sum(isinstance(cell, str) for cell in array[:1].ravel().tolist())
    return None if array.shape[1] == string_count == 2 else ArrayTable(array.copy())
