"""Tables of model inputs, each kept in the user's own container.

Every operation returns a table of the same container, with the same column types, categories and index. A model is
given `native`. Statistics and reports read `frame`, a pandas view that never reaches a model.
"""

import hashlib
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from scipy import sparse

from claimcard.core.arrays import Indices
from claimcard.core.constants import check_rows
from claimcard.core.errors import InputError, first_line, listing, suggestion

Frame: TypeAlias = Any  # A pandas DataFrame. pandas is imported where it is used, since audits of texts do without.
Cells: TypeAlias = np.ndarray[Any, np.dtype[np.object_]]

LARGEST_EXACT_FLOAT = 2**53
MOST_SPARSE_COLUMNS = 100


class Table(ABC):
    """Named columns in the user's container, `native`. An array's columns are named by their positions."""

    has_names = True
    missing: Any = np.nan  # The value of an empty cell.

    def __init__(self, native: Any) -> None:
        self.native = native

    def __len__(self) -> int:
        return int(self.native.shape[0])

    @cached_property
    @abstractmethod
    def names(self) -> list[Any]: ...

    @abstractmethod
    def take(self, rows: Indices) -> Self:
        """A copy of these rows, which may repeat."""

    @abstractmethod
    def select(self, positions: Sequence[int], names: Sequence[Any] | None = None) -> Self:
        """The columns at these positions, under new names if any are given."""

    @abstractmethod
    def cells(self, name: Hashable) -> Cells:
        """A column's exact values, as Python objects."""

    @abstractmethod
    def with_values(self, name: Hashable, values: Sequence[Any] | Cells) -> Self:
        """A copy with other values in one column. The column's type widens only if it cannot hold a value."""

    @abstractmethod
    def concat(self, other: Self) -> Self:
        """These rows, followed by those of a table with the same columns."""

    @abstractmethod
    def to_pandas(self) -> Frame: ...

    @cached_property
    def frame(self) -> Frame:
        """The view for statistics. Columns that share a name cannot be told apart, and are left out."""
        frame = self.to_pandas()
        return frame.loc[:, ~frame.columns.duplicated(keep=False)].reset_index(drop=True).infer_objects()

    def series(self, name: Hashable) -> Any:
        """One column of the view."""
        self.position(name)
        return self.frame[name]

    @cached_property
    def _positions(self) -> Mapping[Hashable, list[int]]:
        positions = defaultdict(list)
        for position, name in enumerate(self.names):
            positions[name].append(position)
        return positions

    def position(self, name: Hashable) -> int:
        found = self._positions.get(name) if isinstance(name, Hashable) else None
        if not found:
            raise InputError(f"The data have no column {name!r}. {suggestion(str(name), map(str, self.names))}")
        if len(found) > 1:
            raise InputError(f"The data have {len(found)} columns called {name!r}. Rename all but one.")
        return found[0]

    def only(self, names: Sequence[Any]) -> Self:
        return self.select([self.position(name) for name in names])

    def without(self, names: Sequence[Any]) -> Self:
        kept = [position for position, name in enumerate(self.names) if name not in names]
        return self if len(kept) == len(self.names) else self.select(kept)

    def title(self, name: Hashable) -> str:
        """What reports call a column."""
        return str(name).strip() if self.has_names else f"input column {name}"

    def batches(self, rows: Indices) -> list[Indices]:
        """Positions among `rows`, divided into sets that may be given to a model together."""
        return [np.arange(len(rows))]

    def digests(self) -> list[bytes]:
        """A hash of each row's content."""
        import pandas as pd

        frame = self.to_pandas()
        columns = [frame.iloc[:, position].reset_index(drop=True) for position in range(frame.shape[1])]
        # Row numbers are not content. A named index is, and a concept may be one of its levels.
        if any(frame.index.names) or frame.index.dtype.kind not in "iu":
            columns += [pd.Series(frame.index.get_level_values(level)) for level in range(frame.index.nlevels)]
        hashable = pd.DataFrame(dict(enumerate(map(_hashable, columns))))
        hashes = pd.util.hash_pandas_object(hashable, index=False).to_numpy()
        return [hashlib.sha256(each.tobytes()).digest() for each in hashes]


def _hashable(column: Any) -> Any:
    """A cell may hold a list or an array, which pandas cannot hash."""
    is_nested = getattr(getattr(column.dtype, "pyarrow_dtype", None), "num_fields", 0) > 0
    if column.dtype != object and not is_nested:
        return column
    return column.astype(object).map(lambda cell: repr(cell.tolist() if hasattr(cell, "tolist") else cell))


def as_cells(values: Sequence[Any] | Cells) -> Cells:
    """One object for each value, even where the values are lists."""
    return np.fromiter(values, dtype=object, count=len(values))


class IndexTraits(NamedTuple):
    """What a pandas index was like before rows were copied to make pairs.

    Attributes:
        is_unique: Whether no label was repeated.
        numbers_rows: Whether it had no name, and its labels were 0, 1, 2 and so on, as pandas makes them up.
        restarts: Whether every set of rows is numbered from 0 again, as a frame of its own would be.
    """

    is_unique: bool
    numbers_rows: bool
    restarts: bool = False

    @classmethod
    def of(cls, index: Any) -> "IndexTraits":
        are_numbers = index.name is None and index.dtype.kind in "iu" and len(index) > 0
        return cls(index.is_unique, bool(are_numbers and index.min() == 0 and index.max() == index.nunique() - 1))


RESTARTING = IndexTraits(is_unique=True, numbers_rows=True, restarts=True)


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

    def cells(self, name: Hashable) -> Cells:
        return self.native.iloc[:, self.position(name)].astype(object).to_numpy(copy=True)

    def with_values(self, name: Hashable, values: Sequence[Any] | Cells) -> Self:
        position = self.position(name)
        return self.with_array(position, pandas_column(as_cells(values), self.native.iloc[:, position].dtype))

    def with_array(self, position: int, column: Any) -> Self:
        """A copy with this `Series`, in its own type, at a position."""
        changed = self.native.copy(deep=False)
        changed.isetitem(position, column.set_axis(changed.index))
        return type(self)(changed, self.index)

    def concat(self, other: Self) -> Self:
        import pandas as pd

        index = self.index._replace(is_unique=self.index.is_unique and other.index.is_unique)
        joined = type(self)(pd.concat([self.native, other.native]), index)
        # pandas would turn two different sets of categories into objects, and long integers beside a gap into floats.
        for position, (own, others) in enumerate(zip(self.native.dtypes, other.native.dtypes, strict=True)):
            if own != others:
                cells = np.concatenate([part.native.iloc[:, position].astype(object) for part in (self, other)])
                joined = joined.with_array(position, pandas_column(cells, own))
        return joined

    def to_pandas(self) -> Frame:
        return self.native

    def batches(self, rows: Indices) -> list[Indices]:
        """A pair's members share their row's index label. Code that aligns on a unique index must get them apart."""
        import pandas as pd

        labels = self.native.index[rows]
        if not self.index.is_unique or labels.is_unique:
            return super().batches(rows)
        codes = pd.Series(labels.factorize()[0])
        occurrence = codes.groupby(codes).cumcount().to_numpy()
        return [np.flatnonzero(occurrence == each) for each in range(occurrence.max() + 1)]


def pandas_column(cells: Cells, dtype: Any) -> Any:
    """The cells in this type, or in the nearest type that changes none of them."""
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
        # A float32 column rounds any value, as it does the user's own.
        is_kept = dtype.kind not in "biuO" or (typed.astype(object)[~is_missing] == new[~is_missing]).all()
        if is_kept and typed.isna().equals(is_missing):
            return typed
    if dtype.kind in "iu" and is_missing.any():
        if not (abs(new[~is_missing]) > LARGEST_EXACT_FLOAT).any():
            return new.astype(float)
        for nullable in ("Int64", "UInt64")[dtype.kind == "u" :]:
            with suppress(TypeError, OverflowError):
                return new.astype(nullable)
        return new
    return new.infer_objects()


class ArrowTable(Table):
    """A `pyarrow.Table`. A record batch is held as one too."""

    missing = None

    @property
    def arrow(self) -> Any:
        return self.native

    def _of(self, arrow: Any) -> Self:
        return type(self)(arrow)

    @cached_property
    def names(self) -> list[Any]:
        return list(self.arrow.column_names)

    def take(self, rows: Indices) -> Self:
        import pyarrow as pa

        columns = [_arrow_take(column, rows) for column in self.arrow.columns]
        return self._of(pa.Table.from_arrays(columns, schema=self.arrow.schema))

    def select(self, positions: Sequence[int], names: Sequence[Any] | None = None) -> Self:
        chosen = self.arrow.select(list(positions))
        return self._of(chosen if names is None else chosen.rename_columns(list(names)))

    def cells(self, name: Hashable) -> Cells:
        return as_cells(self.arrow.column(self.position(name)).to_pylist())

    def with_values(self, name: Hashable, values: Sequence[Any] | Cells) -> Self:
        position = self.position(name)
        column = _arrow_column(list(values), self.arrow.column(position))
        return self._of(self.arrow.set_column(position, self.arrow.field(position).with_type(column.type), column))

    def concat(self, other: Self) -> Self:
        import pyarrow as pa

        return self._of(pa.concat_tables([self.arrow, other.arrow], promote_options="permissive"))

    def to_pandas(self) -> Frame:
        return arrow_to_pandas(self.arrow.replace_schema_metadata())


def _arrow_take(column: Any, rows: Indices) -> Any:
    import pyarrow as pa

    try:
        return column.take(rows)
    except pa.ArrowNotImplementedError:  # As for `string_view`.
        return pa.array([column[row].as_py() for row in rows.tolist()], column.type)


def _arrow_column(values: list[Any], like: Any) -> Any:
    import pyarrow as pa

    if pa.types.is_dictionary(like.type):
        # The categories keep their order, which is what their codes mean.
        known = like.combine_chunks().dictionary.to_pylist()
        codes = {value: code for code, value in enumerate(dict.fromkeys([*known, *values])) if value is not None}
        codes = dict(zip(codes, range(len(codes)), strict=True))
        indices = pa.array([codes.get(value) for value in values], like.type.index_type)
        categories = pa.array(list(codes), like.type.value_type)
        return pa.DictionaryArray.from_arrays(indices, categories, ordered=like.type.ordered)
    with suppress(pa.ArrowException, OverflowError):
        column = pa.array(values, like.type)
        if not pa.types.is_integer(like.type) or column.to_pylist() == values:
            return column
    return pa.array(values)


def arrow_to_pandas(table: Any) -> Frame:
    """As pandas reads it, except that integers too long for a float stay exact beside a missing value."""
    import pandas as pd
    import pyarrow as pa

    try:
        frame = table.to_pandas()
    except pa.ArrowNotImplementedError as error:
        raise InputError(f"pandas cannot hold a column ({first_line(error)}). Cast it to a plainer type.") from error
    except pa.ArrowInvalid:  # A time of day with nanoseconds, which Python's does not have.
        frame = table.to_pandas(types_mapper=lambda kind: pd.ArrowDtype(kind) if kind == pa.time64("ns") else None)
    for position, name in enumerate(frame.columns):
        found = table.schema.get_field_index(str(name))
        if found >= 0 and frame.dtypes.iloc[position].kind == "f" and pa.types.is_integer(table.field(found).type):
            exact = pandas_column(as_cells(table.column(found).to_pylist()), np.dtype(np.int64))
            frame.isetitem(position, pd.Series(exact.array, index=frame.index))
    return frame


class DatasetTable(ArrowTable):
    """A Hugging Face `Dataset`, with its features and its output format."""

    @cached_property
    def arrow(self) -> Any:
        return self.native.with_format("arrow")[:]

    @cached_property
    def names(self) -> list[Any]:
        return list(self.native.column_names)

    def _of(self, arrow: Any) -> Self:
        from datasets import Dataset, DatasetInfo, Features
        from datasets.fingerprint import generate_random_fingerprint

        arrow = arrow.replace_schema_metadata()
        features = Features.from_arrow_schema(arrow.schema)
        for field in self.arrow.schema:
            if field.name in features and arrow.field(field.name).type == field.type:
                features[field.name] = self.native.features[field.name]
        made = Dataset(arrow, DatasetInfo(features=features), fingerprint=generate_random_fingerprint())
        given = self.native.format
        columns = [name for name in made.column_names if name in given["columns"] or name not in self.names]
        made.set_format(given["type"], columns, given["output_all_columns"], **given["format_kwargs"])
        return type(self)(made)

    def cells(self, name: Hashable) -> Cells:
        """Decoded, so that a column of images gives images."""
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
        elif dtype.is_integer() and not _holds_integers(str(dtype).lower(), values):
            are_whole = all(value is None or isinstance(value, int) for value in values)
            dtype = narwhals.Int64() if are_whole else narwhals.Float64()
        column = narwhals.new_series(str(name), values, dtype, backend=wrapped.implementation)
        return type(self)(wrapped.with_columns(column).to_native())

    def concat(self, other: Self) -> Self:
        import narwhals

        own, others = self._wrapped, other._wrapped
        differing = [name for name in own.columns if own.schema[name] != others.schema[name]]
        # Such columns are joined by their values. Until then, this table's first cell stands in for the other's.
        others = others.with_columns(*(own[name][np.zeros(len(other), dtype=np.intp)] for name in differing))
        joined = type(self)(narwhals.concat([own, others]).to_native())
        for name in differing:
            joined = joined.with_values(name, np.append(self.cells(name), other.cells(name)))
        return joined

    def to_pandas(self) -> Frame:
        import narwhals

        # Arrow has no integers of 128 bits.
        wide = [name for name, dtype in self._wrapped.schema.items() if dtype in (narwhals.Int128, narwhals.UInt128)]
        frame = arrow_to_pandas(self._wrapped.with_columns(narwhals.col(name).is_null() for name in wide).to_arrow())
        for name in wide:
            frame[name] = pandas_column(self.cells(name), np.dtype(np.int64))
        return frame


def _holds_integers(dtype: str, values: list[Any]) -> bool:
    count = 2 ** int(re.sub(r"\D", "", dtype))
    least = 0 if dtype.startswith("u") else -count // 2
    return all(value is None or (isinstance(value, int) and 0 <= value - least < count) for value in values)


class ArrayTable(Table):
    """A NumPy array, `[rows, columns]`. `names` are those of the table that a network's numbers came from."""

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
    if dtype.kind in "US":  # These types have a fixed width, which would cut a longer value.
        return cells.astype(dtype.kind) if all(isinstance(cell, str | bytes) for cell in cells) else cells
    return np.asarray(pandas_column(cells, dtype))


class SparseTable(Table):
    """A SciPy sparse matrix or array. A zero is left unstored, which matters: XGBoost reads that as missing."""

    has_names = False

    @cached_property
    def _by_row(self) -> Any:
        return self.native.tocsr()

    def _of(self, matrix: Any) -> Self:
        return type(self)(type(self.native)(matrix))

    @cached_property
    def names(self) -> list[Any]:
        return list(range(self.native.shape[1]))

    def take(self, rows: Indices) -> Self:
        return self._of(self._by_row[rows])

    def select(self, positions: Sequence[int], names: Sequence[Any] | None = None) -> Self:
        return self._of(self._by_row[:, list(positions)])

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
        return self._of(sparse.coo_array((np.append(old.data[kept], column[filled]), (rows, columns)), old.shape))

    def concat(self, other: Self) -> Self:
        return self._of(sparse.vstack([self._by_row, other._by_row], format="csr"))

    def to_pandas(self) -> Frame:
        """Only the fullest columns, since the whole may not fit in memory."""
        import pandas as pd

        counts = np.bincount(self._by_row.indices, minlength=self.native.shape[1])
        fullest = np.sort(np.argsort(-counts, kind="stable")[:MOST_SPARSE_COLUMNS])
        return pd.DataFrame(self._by_row[:, fullest].toarray(), columns=fullest.tolist())

    def digests(self) -> list[bytes]:
        matrix = self._by_row.sorted_indices()
        cuts = matrix.indptr[1:-1]
        rows = zip(np.split(matrix.indices.astype(np.int64), cuts), np.split(matrix.data, cuts), strict=True)
        return [hashlib.sha256(columns.tobytes() + values.tobytes()).digest() for columns, values in rows]


def is_frame(value: Any) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


def table_of(value: Any) -> Table | None:
    """The table that a container holds, or None. Arrays of numbers, and of pairs of texts, are not tables here."""
    if isinstance(value, Table):
        return value
    table = _in_its_container(value)
    if table is not None:
        check_rows(len(table), "the inputs")
        if not len(table):
            raise InputError("There are no inputs. Pass at least one example.")
    return table


def _in_its_container(value: Any) -> Table | None:
    library = type(value).__module__.partition(".")[0]
    names = getattr(value, "column_names", None)
    if isinstance(names, Mapping):
        raise InputError(f"This data set has the splits {listing(names)}. Pass one of them.")
    if is_frame(value):
        for name, dtype in value.dtypes.items():
            if "_view" in str(getattr(dtype, "pyarrow_dtype", "")):
                raise InputError(f"pandas cannot take rows of {name!r}, of type {dtype}. Cast it to a plainer type.")
        return PandasTable(value.copy())  # The user may go on to change their own.
    if sparse.issparse(value):
        return SparseTable(value.copy())
    if library == "pyarrow" and names is not None:
        import pyarrow as pa

        return ArrowTable(pa.table(value))
    if names is not None and hasattr(value, "with_format") and hasattr(value, "__len__"):
        return DatasetTable(value)
    if isinstance(value, np.ndarray):
        return _of_array(value)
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


def _of_array(array: Any) -> Table | None:
    check_unmasked(array)
    if array.dtype.names:
        import pandas as pd

        return PandasTable(pd.DataFrame(array))
    if array.ndim != 2 or array.dtype.kind in "biuf":
        return None
    kinds = Counter(isinstance(cell, str) for cell in array[:1].ravel().tolist())
    return None if array.shape[1] == kinds[True] == 2 else ArrayTable(array.copy())
