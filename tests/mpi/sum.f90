! Sums an array over all ranks through the Fortran bindings.
program sum
  implicit none
  include 'mpif.h'
  integer, parameter :: n = 100000
  integer :: rank, ranks, error, i
  integer, allocatable :: terms(:), sums(:)

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Comm_size(MPI_COMM_WORLD, ranks, error)
  allocate(terms(n), sums(n))
  terms = [(i + rank, i = 1, n)]
  call MPI_Allreduce(terms, sums, n, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
  if (any(sums /= [(i * ranks + ranks * (ranks - 1) / 2, i = 1, n)])) error stop 'CORRUPT'
  if (rank == 0) print '(a, i0, a)', 'fortran ok: ', ranks, ' ranks'
  call MPI_Finalize(error)
end program sum
